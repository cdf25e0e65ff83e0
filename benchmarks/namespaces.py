"""Two hosts on one machine: network namespaces joined by a veth pair, whose bytes the kernel counts.

    with two_hosts(rate="1gbit") as cable:
        launchers = [subprocess.Popen(host.command(...)) for host in cable.hosts]
        ...
        print(cable.bytes_carried())

It needs root and iproute2. The namespaces have no route to anything but each other.
"""

import contextlib
import functools
import json
import os
import secrets
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass

INTERFACE = "cable0"


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str

    def command(self, *words: str | os.PathLike[str]) -> list[str]:
        """The command line that runs `words` on this host, in the same process, with gloo on the cable."""
        inside = ["ip", "netns", "exec", self.namespace, "env", f"GLOO_SOCKET_IFNAME={INTERFACE}"]
        return [*inside, *(os.fspath(word) for word in words)]

    def bytes_sent(self) -> int:
        """To the other host, with headers and acknowledgements. Traffic within a host takes its loopback."""
        (link,) = json.loads(_run("ip", "-n", self.namespace, "-json", "-stats", "link", "show", INTERFACE))
        return link["stats64"]["tx"]["bytes"]


@dataclass(frozen=True)
class Cable:
    hosts: tuple[Host, Host]

    def bytes_carried(self) -> int:
        """In both directions together, since the cable was made."""
        return sum(host.bytes_sent() for host in self.hosts)

    def limit(self, rate: str) -> None:
        """Limits each direction to `rate`, in tc's units, such as `100mbit`."""
        # The bucket must hold a whole offloaded segment (64 KB), and the queue enough that TCP loses none.
        shaper = ["root", "tbf", "rate", rate, "burst", "256kb", "limit", "64mb"]
        for host in self.hosts:
            _run("tc", "-n", host.namespace, "qdisc", "replace", "dev", INTERFACE, *shaper)

    def cut(self) -> None:
        """Drops every packet from now on, and tells neither end, as a host that loses power does."""
        for host in self.hosts:
            _run(
                "tc",
                "-n",
                host.namespace,
                "qdisc",
                "replace",
                "dev",
                INTERFACE,
                "root",
                "pfifo",
                "limit",
                "0",
            )


@contextlib.contextmanager
def two_hosts(rate: str | None = None) -> Iterator[Cable]:
    """The caller ends the processes that it started on them."""
    token = secrets.token_hex(4)
    first, second = (Host(f"fp8-{token}-{number}", f"10.208.0.{number + 1}") for number in range(2))
    with _namespace(first.namespace), _namespace(second.namespace):
        ends = [[INTERFACE, "netns", host.namespace] for host in (first, second)]
        _run("ip", "link", "add", *ends[0], "type", "veth", "peer", "name", *ends[1])
        for host in (first, second):
            _run("ip", "-n", host.namespace, "address", "add", f"{host.address}/24", "dev", INTERFACE)
            for interface in ("lo", INTERFACE):
                _run("ip", "-n", host.namespace, "link", "set", interface, "up")
        cable = Cable((first, second))
        if rate is not None:
            cable.limit(rate)
        yield cable


@functools.cache
def why_unavailable() -> str | None:
    """What keeps `two_hosts` from working here, or None."""
    if os.geteuid():
        return "network namespaces need root"
    if not (shutil.which("ip") and shutil.which("tc")):
        return "network namespaces need ip and tc, from the iproute2 package"
    try:
        with two_hosts():
            return None
    except RuntimeError as error:
        return f"this system does not allow network namespaces: {error}"


@contextlib.contextmanager
def _namespace(name: str) -> Iterator[None]:
    _run("ip", "netns", "add", name)
    try:
        yield
    finally:
        _run("ip", "netns", "delete", name)


def _run(*command: str) -> str:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"`{' '.join(command)}` failed: {result.stderr.strip()}")
    return result.stdout
