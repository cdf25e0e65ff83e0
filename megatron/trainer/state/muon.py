"""Muon's update. Each matrix's gradient is gathered at its home, which orthogonalizes the momentum and deals it out.

So the result does not depend on the layout, and no work is done twice. The matrices go in rounds: while a home
computes one, the next one's gradients and the last one's updates are in transit.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fp8.comm import Pending
from fp8.comm.pending import Steps
from fp8.optim.keys import key_of
from fp8.optim.momentum import Momentum
from fp8.optim.orthogonal import orthogonalized
from fp8.polynomials import SCALES
from megatron.trainer.config.optimizer import OptimizerConfig
from megatron.trainer.model.update_rules import MUON, Split
from megatron.trainer.state.homes import Piece, WholeMatrix
from megatron.trainer.state.model_state import ModelState
from megatron.trainer.state.parcels import Pieces, Round


class MuonUpdate:
    def __init__(self, model_state: ModelState, config: OptimizerConfig) -> None:
        self._config = config
        self._link = model_state.links.homes
        self._device = model_state.device
        self._states = {state.entry.name: state for state in model_state.states if state.dtypes.rule is MUON}
        self._momenta = {matrix: Momentum(*moments) for matrix, moments in model_state.whole_moments.items()}
        homes = model_state.homes
        self._rounds = [Round(homes, by_home, self._link.rank) for by_home in homes.rounds]
        self._update_dtype = torch.bfloat16 if config.iterates_in_bf16 else torch.float32

    def step(self, *, lr: float, grad_scale: float, key: tuple[int, ...]) -> None:
        """Every rank of a stage must call it."""
        if not self._rounds:
            return
        gathering = Pending(self._gather(self._rounds[0]))
        dealing: Pending[None] = Pending.finished(None)
        for current, following in itertools.zip_longest(self._rounds, self._rounds[1:]):
            gradients = gathering.wait()
            gathering = Pending.finished([]) if following is None else Pending(self._gather(following))
            updates = self._updates(current.matrices, gradients, grad_scale, key)
            dealing.wait()
            dealing = Pending(self._deal(current, updates, lr, key))
        dealing.wait()

    @property
    def _grad_dtype(self) -> torch.dtype:
        """It holds all the gradients exactly."""
        dtypes = (state.dtypes for state in self._states.values())
        is_wide = any(each.grad == torch.float32 or not each.whole_grad for each in dtypes)
        return torch.float32 if is_wide else torch.bfloat16

    def _gradient(self, piece: Piece) -> Tensor:
        return self._states[piece.matrix.held.name].read_grad(piece.rows)

    def _gather(self, current: Round) -> Steps[Pieces]:
        pieces = [(piece, self._gradient(piece)) for piece in current.local]
        if current.has_transfers:
            route = current.gradients
            dtype = self._grad_dtype
            messages = self._encoded(route.sent.packed(self._gradient, dtype, self._device))
            pieces += yield from route.deliver(self._link, messages, dtype)
        return pieces

    def _deal(
        self, current: Round, updates: dict[WholeMatrix, Tensor], lr: float, key: tuple[int, ...]
    ) -> Steps[None]:
        """Sends the updates to their owners, and applies those that come here. It empties `updates`, to free them."""
        self._apply([(piece, updates.pop(piece.matrix)) for piece in current.local], lr, key)
        if not current.has_transfers:
            return
        dtype = self._update_dtype
        once = current.gradients.received  # has each piece once, however many members own it
        messages = self._encoded(
            once.packed(lambda piece: updates[piece.matrix][piece.region], dtype, self._device)
        )
        updates.clear()
        messages = once.chosen(messages, current.updates[0].sent)
        for route in current.updates:
            self._apply((yield from route.deliver(self._link, messages, dtype)), lr, key)

    def _encoded(self, values: Tensor) -> Tensor:
        return self._link.codec.encode(values, values.dtype)

    def _updates(
        self, matrices: Sequence[WholeMatrix], pieces: Pieces, grad_scale: float, key: tuple[int, ...]
    ) -> dict[WholeMatrix, Tensor]:
        """It empties `pieces`, to free them."""
        gradients = self._joined(pieces)
        pieces.clear()
        updates: dict[WholeMatrix, Tensor] = {}
        runs = itertools.groupby(matrices, lambda each: (each.stored.shape, each.splits))
        for (shape, splits), alike in runs:
            batch = list(alike)
            directions = torch.empty(len(batch), *shape, dtype=self._update_dtype, device=self._device)
            for matrix, direction in zip(batch, directions, strict=True):
                self._momenta[matrix].advance(
                    gradients.pop(matrix),
                    direction,
                    beta=self._config.muon_momentum,
                    nesterov=self._config.muon_nesterov,
                    key=key_of(*key, matrix.stored.name),
                    grad_scale=grad_scale,
                )
            updates |= zip(batch, self._split_and_orthogonalized(directions, splits), strict=True)
        return updates

    def _joined(self, pieces: Pieces) -> dict[WholeMatrix, Tensor]:
        wholes: dict[WholeMatrix, Tensor] = {}
        targets = []
        sources = []
        for piece, values in pieces:
            matrix = piece.matrix
            if values.shape == matrix.stored.shape:
                wholes[matrix] = values
                continue
            if matrix not in wholes:
                wholes[matrix] = values.new_empty(matrix.stored.shape)
            targets.append(wholes[matrix][piece.region])
            sources.append(values)
        if targets:
            torch._foreach_copy_(targets, sources)
        return wholes

    def _split_and_orthogonalized(self, directions: Tensor, splits: Sequence[Split]) -> Tensor:
        count, rows, cols = directions.shape
        if len(splits) == 1 and splits[0].height == rows:
            return self._orthogonalized(directions)
        sizes = [split.rows for split in splits]
        by_group = directions.view(count, -1, sum(sizes), cols)
        for split, part in zip(splits, by_group.split(sizes, 2), strict=True):
            part.copy_(self._orthogonalized(part.reshape(-1, split.height, cols)).view(part.shape))
        return directions

    def _orthogonalized(self, matrices: Tensor) -> Tensor:
        config = self._config
        _, outputs, inputs = matrices.shape
        scale = SCALES[config.muon_scale_mode](outputs, inputs) * config.muon_extra_scale_factor
        with _tf32(matrices.is_cuda and config.muon_fp32_matmul_prec == "high"):
            return orthogonalized(matrices, config.polynomials, scale)

    def _apply(self, updates: Pieces, lr: float, key: tuple[int, ...]) -> None:
        for piece, update in updates:
            state = self._states[piece.matrix.held.name]
            state.descend(piece.rows, update, lr=lr, weight_decay=self._config.weight_decay, key=key)


@contextlib.contextmanager
def _tf32(is_wanted: bool) -> Iterator[None]:
    if not is_wanted:
        yield
        return
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
