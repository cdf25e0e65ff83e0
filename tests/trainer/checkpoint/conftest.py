import functools
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.training import Run, train

pytest.register_assert_rewrite("tests.trainer.checkpoint.helpers")


@dataclass
class Saved:
    folder: Path
    run: Run


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Trains once for each set of flags, saving at steps 5 and 10. Tests must not change the folder."""

    @functools.cache
    def make(flags, world, family):
        folder = tmp_path_factory.mktemp("saved")
        return Saved(folder, train(f"--save {folder} --save-interval 5 {flags}", world, family))

    return lambda flags="", world=1, family="gpt": make(" ".join(flags.split()), world, family)
