import contextlib

import pytest

pytest.register_assert_rewrite("tests.cluster.jobs")

from tests.cluster.jobs import Jobs  # noqa: E402


@pytest.fixture
def jobs(tmp_path):
    with contextlib.closing(Jobs(tmp_path)) as started:
        yield started
