"""Where a tensor-parallel GEMM is split."""

import math

import pytest

from fp8.mcore.parallel.waves import Product, best_split, splitting_pays
from fp8.target import Target

H100, B200 = Target(True, (9, 0)), Target(True, (10, 0), multiprocessors=148)
# Of the GEMMs of a 13B layer that hide a transfer at TP2: columns, depth, and the bytes of a row that travels.
GPT_13B = [
    (7680, 5120, 5120),
    (10240, 5120, 5120),
    (2560, 5120, 5120),
    (5120, 2560, 10240),
    (5120, 10240, 10240),
]


def waves(rows, cols, target):
    return math.ceil(math.ceil(rows / 128) * math.ceil(cols / 256) / target.multiprocessors)


@pytest.mark.parametrize("target", [H100, B200], ids=["H100", "B200"])
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(("cols", "depth", "sent"), GPT_13B)
def test_a_13b_layers_gemms_hide_their_transfers_without_one_more_wave(cols, depth, sent, rank, target):
    product = Product(2, 1024, cols, depth, 1, sent)
    hiding, (rest,) = best_split(product, rank, target)
    assert splitting_pays(product, gpu=True)
    split = [waves(rows.stop - rows.start, cols, target) for rows in (hiding, rest)]
    assert sum(split) == waves(2048, cols, target)


def test_a_gemm_of_one_wave_stays_whole():
    product = Product(2, 512, 1536, 1024, 1, 1024)
    assert best_split(product, 0, H100).hiding is None and not splitting_pays(product, gpu=True)


@pytest.mark.parametrize("ranks", [2, 4, 8])
@pytest.mark.parametrize("own_rows", [17, 256, 1000, 1024, 4096])
def test_every_row_is_multiplied_once_and_only_own_ones_hide(ranks, own_rows):
    for rank in range(ranks):
        hiding, rest = best_split(Product(ranks, own_rows, 7168, 8192, 1, 8192), rank, H100)
        tokens = list(range(ranks * own_rows))
        hidden = [] if hiding is None else tokens[hiding]
        assert sorted(hidden + [token for rows in rest for token in tokens[rows]]) == tokens
        assert all(token // own_rows == rank for token in hidden)
