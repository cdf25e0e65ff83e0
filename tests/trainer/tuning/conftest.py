import functools

import pytest

from tests.trainer.tuning.helpers import import_tiny


@pytest.fixture(scope="session")
def imported(tmp_path_factory):
    """Gives the folder of a tiny model by its name: `hf` is transformers' own, and `base` its import."""
    return functools.cache(lambda name: import_tiny(name, tmp_path_factory.mktemp("tuning")))
