"""A step's update, at every level of precision: clipping, and then each parameter's rule."""

import math
from collections import defaultdict

import torch

from fp8 import delayed
from fp8.optim.keys import key_of
from fp8.optim.slots import AdamSlot, AdamUpdate, SumOfSquares, sum_of_squares
from megatron.trainer.config.optimizer import OptimizerConfig
from megatron.trainer.model.parameters import OUTPUT_WEIGHT, WORD_EMBEDDINGS
from megatron.trainer.model.update_rules import ADAMW
from megatron.trainer.state.model_state import ModelState
from megatron.trainer.state.muon import MuonUpdate
from megatron.trainer.state.parameter_state import ParameterState


def takes(norm: float, most_norm: float) -> bool:
    """Whether a step with this gradient norm is taken."""
    return math.isfinite(norm) and norm <= most_norm


class _Work:
    """The kernels' work on the state where it lies. Laying it out at each step would take longer than they do."""

    def __init__(self, model_state: ModelState, weight_decay: float) -> None:
        self.slots = {
            state: list(state.slots(weight_decay))
            for state in model_state.states
            if state.dtypes.rule is ADAMW
        }
        embeddings: list[AdamSlot] = []
        others: list[AdamSlot] = []
        for state, slots in self.slots.items():
            if state.entry.name in (WORD_EMBEDDINGS, OUTPUT_WEIGHT):
                embeddings += slots
            else:
                others += slots
        self.embeddings = AdamUpdate(embeddings)
        self.others = AdamUpdate(others)
        by_copies = defaultdict(list)
        for state in model_state.states:
            if state.owns:
                by_copies[_copies_of(state, model_state)].append(state.owned_grad)
        self.squares_by_copies = {copies: SumOfSquares(grads) for copies, grads in by_copies.items()}


def _copies_of(state: ParameterState, model_state: ModelState) -> int:
    """How many ranks own the same rows."""
    ends = 2 if state in model_state.tied and model_state.links.pp.size > 1 else 1
    return ends * math.prod(link.size for link in model_state.replicas(state))


class Optimizer:
    def __init__(self, model_state: ModelState, config: OptimizerConfig) -> None:
        self.states = model_state.states
        self._model_state = model_state
        self._config = config
        self._work: _Work | None = None
        self._muon = MuonUpdate(model_state, config)

    def widen_gradients(self) -> bool:
        """From now on BF16 gradients accumulate in FP32, and their values are dropped. Returns whether any did."""
        narrow = [state for state in self.states if state.dtypes.grad == torch.bfloat16]
        if narrow:
            self._work = None  # first, since it would keep the old gradients in memory
        for state in narrow:
            state.widen_grad()
        return bool(narrow)

    @torch.no_grad()
    def step(
        self,
        number: int,
        key: tuple[int, ...],
        lr: float,
        embedding_lr: float | None = None,
        most_norm: float = math.inf,
    ) -> float:
        """Step `number`, from 1, with the stochastic rounding that follows from `key`. Returns the gradient's norm.

        If `takes` refuses that, no rank changes anything. `embedding_lr` is also the head's.
        """
        config = self._config
        histories = list(self._model_state.histories.values())
        work = self._work = self._work or _Work(self._model_state, config.weight_decay)
        for state, slots in work.slots.items():  # while the GPU is still busy
            for slot in slots:
                slot.key = key_of(*key, state.placement.name)
        norm = self._grad_norm(work)
        if not takes(norm, most_norm):
            delayed.forget_step(histories)
            return norm
        if amaxes := [state.amax for state in self.states if state.amax is not None]:
            torch._foreach_zero_(amaxes)
        scale = min(1.0, config.clip_grad / (norm + 1e-6)) if config.clip_grad else 1.0
        beta1 = config.adam_beta1
        beta2 = config.adam_beta2
        eps = config.adam_eps
        if embedding_lr is None:
            embedding_lr = lr
        for update, rate in ((work.others, lr), (work.embeddings, embedding_lr)):
            update.step(lr=rate, beta1=beta1, beta2=beta2, eps=eps, step=number, grad_scale=scale)
        self._muon.step(lr=lr, grad_scale=scale, key=key)
        delayed.advance(histories, self._model_state.links.stage.raise_to_largest)
        return norm

    def params_norm(self) -> float:
        """Of the whole model's master weights."""
        masters = [block.master for block in self._model_state.blocks() if block.primary]
        total = torch.zeros(1, dtype=torch.float64, device=self._model_state.device)
        if masters:
            total += sum_of_squares(masters)
        return math.sqrt(self._model_state.links.world.all_reduce_exact(total).item())

    def _grad_norm(self, work: _Work) -> float:
        # Every copy counts its share, instead of one copy counting whole, so that a NaN on any rank is seen.
        model_state = self._model_state
        total = torch.zeros(1, dtype=torch.float64, device=model_state.device)
        for copies, squares in work.squares_by_copies.items():
            total += squares() / copies
        return math.sqrt(model_state.links.world.all_reduce_exact(total).item())
