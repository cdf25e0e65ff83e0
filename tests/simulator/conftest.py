from pathlib import Path

import pytest

from tests.simulator.running import output_of

HERE = Path(__file__).parent


@pytest.hookimpl(tryfirst=True)  # before tests are chosen by their marks
def pytest_collection_modifyitems(items):
    for item in items:
        if HERE in item.path.parents:
            item.add_marker(pytest.mark.simulator)
            if not item.get_closest_marker("timeout"):
                item.add_marker(pytest.mark.timeout(func_only=True))  # the first waits for the install


@pytest.fixture(scope="session", autouse=True)
def installed():
    output_of("true", timeout=3600)
