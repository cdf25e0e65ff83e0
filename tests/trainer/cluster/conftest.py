import contextlib

import pytest

pytest.register_assert_rewrite("tests.trainer.cluster.jobs")

from tests.trainer.cluster.jobs import Jobs  # noqa: E402


@pytest.fixture
def jobs(tmp_path):
    with contextlib.closing(Jobs(tmp_path)) as started:
        yield started
