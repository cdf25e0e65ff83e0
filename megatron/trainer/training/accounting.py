"""Adds up, across ranks, what was sent and what is held."""

import dataclasses
from collections import defaultdict
from dataclasses import dataclass

import torch

from fp8 import mesh
from fp8.comm import Traffic
from megatron.trainer.engine.memory import peak_bytes
from megatron.trainer.engine.stepping import Engine
from megatron.trainer.report.metrics import Row


@dataclass(frozen=True)
class Tally:
    """Calls and bytes are summed over the ranks. Seconds and memory are means."""

    traffic: dict[tuple[str, str], Traffic]  # by link and operation
    memory: dict[str, float]
    saturated: int
    has_requests: bool
    link_names: tuple[str, ...]

    def fields(self) -> Row:
        """The entries of a training row of the metrics."""
        sent = dict.fromkeys(self.link_names, 0)
        between_hosts = dict.fromkeys(self.link_names, 0)
        links: defaultdict[str, Row] = defaultdict(dict)
        for (link, operation), traffic in self.traffic.items():
            sent[link] += traffic.bytes
            between_hosts[link] += traffic.bytes_between_hosts
            links[link][operation] = dataclasses.asdict(traffic)
        return {
            **self.memory,
            "wire_bytes": sent,
            "wire_bytes_between_hosts": between_hosts,
            "links": dict(links),
            "fp8_saturated": self.saturated,
        }


class Accountant:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._link_names = (*engine.rank.links.axes, mesh.OTHER)
        operations = {kind.counted_as: kind.operations for kind in mesh.LINKS.values()}
        self._keys = [(name, operation) for name in self._link_names for operation in operations[name]]
        self.totals: defaultdict[tuple[str, str], Traffic] = defaultdict(Traffic)

    def tally(self, has_requests: bool = False) -> Tally:
        """Everything since the last call, in one all-reduce, which also tells all if any rank has a request."""
        rank = self._engine.rank
        world = rank.links.world
        entries = rank.links.ledger.take()
        if uncounted := entries.keys() - set(self._keys):
            raise LookupError(f"the metrics have no place for the traffic of {uncounted}")
        memory = self._memory()
        numbers = [float(has_requests), self._take_saturated(), *memory.values()]
        traffic_start = len(numbers)
        for key in self._keys:
            numbers += dataclasses.astuple(entries.get(key, Traffic()))
        sums = world.all_reduce_exact(torch.tensor(numbers, dtype=torch.float64, device=rank.device)).cpu()
        requests, saturated, *memory_sums = sums[:traffic_start].tolist()
        rows = sums[traffic_start:].view(len(self._keys), -1).tolist()
        traffic = {}
        for key, (calls, sent, between, seconds) in zip(self._keys, rows, strict=True):
            if calls or sent:
                traffic[key] = Traffic(int(calls), int(sent), int(between), seconds / world.size)
                self.totals[key].add(traffic[key])
        return Tally(
            traffic=traffic,
            memory={name: total / world.size for name, total in zip(memory, memory_sums, strict=True)},
            saturated=int(saturated),
            has_requests=requests > 0,
            link_names=self._link_names,
        )

    def _memory(self) -> dict[str, float]:
        state = self._engine.state
        return {
            "state_bytes_per_param": state.nbytes / state.num_parameters,
            "weight_cache_bytes_per_param": self._engine.weight_cache_bytes / state.num_parameters,
            "peak_memory_bytes": peak_bytes(self._engine.rank.device),
        }

    def _take_saturated(self) -> float:
        counters = [amax.saturated for amax in self._engine.state.histories.values()]
        if not counters:
            return 0.0
        total = torch.stack(counters).sum().item()
        torch._foreach_zero_(counters)
        return total
