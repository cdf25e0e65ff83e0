"""AdamW's update of the rows that a rank owns, at every level of precision."""

import math
from collections import defaultdict

import torch

from fp8 import delayed
from fp8.optim.slots import AdamSlot, adamw_step, sum_of_squares
from megatron.trainer.config.training import TrainingConfig
from megatron.trainer.model.parameters import OUTPUT_WEIGHT, WORD_EMBEDDINGS
from megatron.trainer.state.model_state import ModelState


def takes(norm: float, most_norm: float) -> bool:
    """Whether a step with this gradient norm is taken."""
    return math.isfinite(norm) and norm <= most_norm


class Optimizer:
    def __init__(self, held: ModelState, config: TrainingConfig) -> None:
        self.states, self._held, self._config = held.states, held, config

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
        config, norm, histories = self._config, self._grad_norm(), list(self._held.histories.values())
        if not takes(norm, most_norm):
            delayed.forget_step(histories)
            return norm
        if amaxes := [state.amax for state in self.states if state.amax is not None]:
            torch._foreach_zero_(amaxes)
        slots: defaultdict[float, list[AdamSlot]] = defaultdict(list)  # by rate
        for state in self.states:
            rate = embedding_lr if state.entry.name in (WORD_EMBEDDINGS, OUTPUT_WEIGHT) else None
            slots[lr if rate is None else rate] += state.slots(key, config.weight_decay)
        scale = min(1.0, config.clip_grad / (norm + 1e-6)) if config.clip_grad else 1.0
        beta1, beta2, eps = config.adam_beta1, config.adam_beta2, config.adam_eps
        for rate, some in slots.items():
            adamw_step(some, lr=rate, beta1=beta1, beta2=beta2, eps=eps, step=number, grad_scale=scale)
        delayed.advance(histories, self._held.links.stage.raise_to_largest)
        return norm

    def params_norm(self) -> float:
        """Of the whole model's master weights."""
        masters = [block.master for block in self._held.blocks() if block.primary]
        total = torch.zeros(1, dtype=torch.float64, device=self._held.device) + (
            sum_of_squares(masters) if masters else 0
        )
        return math.sqrt(self._held.links.world.all_reduce_exact(total).item())

    def _grad_norm(self) -> float:
        # Every copy counts its share, instead of one copy counting whole, so that a NaN on any rank is seen.
        held, by_copies = self._held, defaultdict(list)
        for state in self.states:
            if state.owns:
                ends = 2 if state in held.tied and held.links.pp.size > 1 else 1
                by_copies[ends * math.prod(link.size for link in held.replicas(state))].append(
                    state.owned_grad
                )
        total = torch.zeros(1, dtype=torch.float64, device=held.device)
        for copies, grads in by_copies.items():
            total += sum_of_squares(grads) / copies
        return math.sqrt(held.links.world.all_reduce_exact(total).item())
