"""Two hosts for a test: network namespaces joined by a veth pair."""

import pytest

from benchmarks import namespaces


def two_hosts(rate=None):
    """`benchmarks.namespaces.two_hosts`, which skips the test where that cannot work."""
    if reason := namespaces.why_unavailable():
        pytest.skip(reason)
    return namespaces.two_hosts(rate)
