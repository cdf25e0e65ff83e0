"""What Muon's update computes, sends and needs as scratch, beyond an update that works value by value."""

import math
from collections import Counter

from megatron.trainer.model.parameters import Parameter
from megatron.trainer.plan.groups import FP8, Grid, Sent, message_bytes
from megatron.trainer.plan.stages import LocalParameter, Stage
from megatron.trainer.state.homes import CHUNK, flops_of, round_values

# The direction, the matrix before and after a step, and two Gram matrices, which are no larger.
_BUFFERS_OF_AN_ITERATION = 5


def busiest_flops(stage: Stage) -> float:
    """An estimate, without the work of finding each matrix's home."""
    each = {p: flops_of(_one_matrix(p), stage.config) for p in stage.whole_matrices}
    total = sum(flops * (p.entry.experts or 1) for p, flops in each.items())
    return max([total / (stage.tp * stage.dp), *each.values()])


def traffic(stage: Stage, grid: Grid, exact: bool) -> Sent:
    """Gradients to the homes, and updates from them. Unless `exact`, pieces are even and unpadded."""
    hosts = grid.hosts(stage.index)
    gradient_bytes, update_bytes = _chunk_bytes(stage)
    if not exact:
        shared = (p for p in stage.whole_matrices if _holders(stage, p) > 1)
        chunks = sum(p.size / stage.shard_group_size(p) for p in shared) / CHUNK  # that one rank owns
        total = int(chunks * (len(hosts) - 1) * (gradient_bytes / grid.instances + update_bytes))
        return Sent(total, total - total // len(set(hosts)))
    homes = stage.homes
    totals: Counter[bool] = Counter()  # by whether they leave their host
    for matrix, home in homes.home.items():
        for member in matrix.members:
            if member != home:
                gradients = sum(piece.chunks for piece in homes.given_pieces(matrix, member))
                updates = sum(piece.chunks for piece in homes.pieces(matrix, member))
                totals[hosts[member] != hosts[home]] += gradients * gradient_bytes + updates * update_bytes
    return Sent(totals.total(), totals[True])


def imbalance(stage: Stage) -> float:
    """How many times the mean the busiest home sends, at least."""
    return max(1.0, _largest(stage) / _share(stage)) if stage.whole_matrices else 1.0


def rounds(stage: Stage) -> int:
    """An estimate, as if every round were full."""
    if not stage.whole_matrices:
        return 0
    return math.ceil(_share(stage) / round_values(_largest(stage), stage.config))


def scratch_bytes(stage: Stage) -> int:
    """Of a round's matrices at their home, and of the messages of the rounds before and after it."""
    if not stage.whole_matrices:
        return 0
    largest = _largest(stage)
    values = min(round_values(largest, stage.config), int(_share(stage)) + largest)
    gradient, update = _value_bytes(stage)
    computing = max(2 * gradient + update, _BUFFERS_OF_AN_ITERATION * update)
    if stage.tp * stage.dp == 1:
        return values * computing
    return values * computing + 2 * values * sum(_chunk_bytes(stage)) // CHUNK


def _one_matrix(p: LocalParameter) -> Parameter:
    return p.entry.of_expert(0) if p.is_of_experts else p.entry


def _largest(stage: Stage) -> int:
    return max(math.prod(_one_matrix(p).shape) for p in stage.whole_matrices)


def _share(stage: Stage) -> float:
    """The values of the mean home."""
    return sum(math.prod(p.entry.shape) for p in stage.whole_matrices) / (stage.tp * stage.dp)


def _holders(stage: Stage, p: LocalParameter) -> int:
    groups = stage.config.parallel.expert_model_parallel_size if p.is_of_experts else 1
    return stage.tp * stage.dp // groups


def _value_bytes(stage: Stage) -> tuple[int, int]:
    """Of a gradient and of an update."""
    gradient = max((p.summed_bytes for p in stage.whole_matrices), default=0)
    return gradient, 2 if stage.config.optimizer.iterates_in_bf16 else 4


def _chunk_bytes(stage: Stage) -> tuple[int, int]:
    """The same for a chunk on the link."""
    gradient, update = (FP8, FP8) if stage.sends_fp8("homes") else _value_bytes(stage)
    return message_bytes(CHUNK, gradient), message_bytes(CHUNK, update)
