"""Properties of the shards and buckets of any list of matrices, checked row by row and value by value."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from fp8.formats import E4M3
from fp8.optim import Placement
from megatron.trainer.model.parameters import Parameter, Role
from megatron.trainer.state.buckets import Matrix, cut_rows, plan_buckets, split_rows
from megatron.trainer.state.dtypes import StateDtypes
from megatron.trainer.state.parameter_state import ParameterState

RANKS = st.integers(1, 9)
MATRICES = st.lists(
    st.builds(Matrix, rows=st.integers(1, 700), cols=st.integers(1, 300), unit=st.sampled_from([1, 32, 128])),
    min_size=1,
    max_size=8,
)


def assert_partition(shards, matrix):
    """Every row has one owner, owners are in the rows' order, and no block of rows has two."""
    assert [row for shard in shards for row in shard] == list(range(matrix.rows))
    owners = {(row // matrix.unit, rank) for rank, shard in enumerate(shards) for row in shard}
    assert len(owners) == len({block for block, _ in owners})


@given(MATRICES, RANKS)
def test_each_matrix_is_split_as_evenly_as_its_blocks_allow(matrices, ranks):
    for matrix, shards in zip(matrices, split_rows(matrices, ranks), strict=True):
        assert len(shards) == ranks
        assert_partition(shards, matrix)
        blocks = [len({row // matrix.unit for row in shard}) for shard in shards]
        assert max(blocks) - min(blocks) <= 1


@given(st.integers(1, 700), st.integers(1, 300), MATRICES, MATRICES, RANKS)
def test_a_tied_weight_is_split_alike_whatever_else_its_stages_have(rows, cols, first, last, ranks):
    tied = Matrix(rows, cols, unit=1)
    assert split_rows([tied, *first], ranks)[0] == split_rows([*last, tied], ranks)[-1]


@given(st.lists(st.tuples(st.integers(1, 12), st.integers(1, 300)), min_size=1, max_size=20), RANKS)
def test_spare_blocks_leave_no_rank_more_than_the_widest_block_ahead(sizes, ranks):
    matrices = [Matrix(128 * blocks, cols, unit=128) for blocks, cols in sizes]
    cuts = list(zip(matrices, split_rows(matrices, ranks), strict=True))
    loads = [sum(len(shards[rank]) * matrix.cols for matrix, shards in cuts) for rank in range(ranks)]
    assert max(loads) - min(loads) <= 128 * max(matrix.cols for matrix in matrices)


def dtypes_with(unit, whole_grad):
    if unit == 1:
        return StateDtypes(torch.bfloat16, whole_grad=whole_grad)
    return StateDtypes(E4M3.dtype, weight_block=(unit, unit), whole_grad=whole_grad)


@given(MATRICES, RANKS, st.booleans())
def test_a_rank_owns_whole_blocks_and_under_full_sharding_its_part_of_a_reduce_scatter(
    matrices, ranks, whole
):
    described = [((matrix.rows, matrix.cols), dtypes_with(matrix.unit, whole)) for matrix in matrices]
    for matrix, (_, dtypes), shards in zip(matrices, described, cut_rows(described, ranks), strict=True):
        assert_partition(shards, matrix)
        if not whole:
            parts = torch.arange(ranks * dtypes.share(matrix.rows, ranks)).chunk(ranks)
            assert [list(shard) for shard in shards] == [part[part < matrix.rows].tolist() for part in parts]


def state_with_gradient(gradient):
    placement = Placement("matrix", tuple(gradient.shape))
    entry = Parameter("matrix", Role.MATRIX, placement.shape)
    state = ParameterState(
        entry, placement, StateDtypes(torch.float32), range(0), gradient.dtype, gradient.device
    )
    state.add_grad(gradient, key=())
    return state


@given(
    st.lists(st.tuples(st.integers(1, 40), st.integers(1, 200)), min_size=1, max_size=5),
    RANKS,
    st.integers(1, 6000),
)
def test_buckets_carry_each_value_once_to_its_owner_and_no_scale_spans_two_matrices(shapes, ranks, size):
    spacing = 10_000  # a value tells its matrix and its place there
    gradients = [
        spacing * number + torch.arange(1.0, rows * cols + 1).view(rows, cols)
        for number, (rows, cols) in enumerate(shapes)
    ]
    cuts = split_rows([Matrix(rows, cols, unit=1) for rows, cols in shapes], ranks)
    buckets = plan_buckets(dict(zip(map(state_with_gradient, gradients), cuts, strict=True)), ranks, size)
    staged = [bucket.staged_gradients() for bucket in buckets]
    room = max(size // ranks, *(cols for _, cols in shapes))
    assert all(part.shape[1] % 128 == 0 and part.shape[1] < room + 128 for part in staged)
    for rank, sent in enumerate(torch.cat(staged, dim=1)):
        owned = [gradient[list(cut[rank])].flatten() for gradient, cut in zip(gradients, cuts, strict=True)]
        assert torch.equal(sent[sent != 0], torch.cat(owned))
        for segment in sent.view(-1, 128):
            assert len((segment[segment != 0] // spacing).unique()) <= 1
