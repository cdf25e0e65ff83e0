from pathlib import Path

import pytest

from tests.simulator.running import output_of
from tests.support.experts import UNEVEN, fix_routing
from tests.support.ranks import run_ranks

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


def save_references(folder, models):
    from tests.gpu import training

    fix_routing(UNEVEN)
    training.save_references(folder, models)


@pytest.fixture(scope="session")
def references(tmp_path_factory):
    """A function that gives a folder with these models' FP32 results from the CPU, as the GPU check saves them."""
    folder = tmp_path_factory.mktemp("references")

    def with_models(*models):
        if missing := {model for model in models if not (folder / model).exists()}:
            run_ranks(1, save_references, folder, missing)
        return folder

    return with_models
