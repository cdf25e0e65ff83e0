"""Megatron Core's router, with its collectives on links and its statistics kept for the trainer to take."""

from typing import Any

import torch
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from fp8.comm import Link

LOSSES = ("load_balancing_loss", "seq_load_balancing_loss", "z_loss")  # as Megatron-LM logs them
_TYPES = ("aux_loss", "seq_aux_loss")
_DTYPES = {"fp32": torch.float32, "fp64": torch.float64}

vars(moe_utils).setdefault("te_general_gemm", None)  # which 0.16 reads even without Transformer Engine


class Router(TopKRouter):
    """The members of `tensor`, and of `context` if there is one, hold equal parts of each sample's tokens.

    The gradient of its parameters is to be summed over the first, and averaged over the second.
    """

    def __init__(self, *args: Any, tensor: Link, context: Link | None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._sharers = [link for link in (tensor, context) if link is not None]
        self._context_size = context.size if context else 1
        self._parts = tensor.size * self._context_size
        self._sums: Tensor | None = None

    def forward(self, hidden_states: Tensor, *unused: Any) -> tuple[Tensor, Tensor, Tensor]:
        """For [s, b, h]: each token's weights and experts, [s * b, k], and how many tokens each expert has."""
        config = self.config
        dtype = _DTYPES.get(config.moe_router_dtype, hidden_states.dtype)
        logits = moe_utils.router_gating_linear(
            hidden_states.contiguous(), self.weight, self.bias, dtype
        ).flatten(0, 1)
        weights, is_chosen = self.choose(logits)
        chosen, counts = is_chosen.to(torch.uint8).topk(self.topk, sorted=False).indices, is_chosen.sum(0)
        weights = weights.gather(1, chosen).float()
        if self.training and torch.is_grad_enabled():  # so a recomputed layer counts once
            weights = self._with_losses(weights, logits.float(), hidden_states.shape[1], counts)
        return weights, chosen, counts

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        config = self.config
        return moe_utils.topk_routing_with_score_function(
            logits,
            self.topk,
            use_pre_softmax=config.moe_router_pre_softmax,
            num_groups=config.moe_router_num_groups,
            group_topk=config.moe_router_group_topk,
            scaling_factor=config.moe_router_topk_scaling_factor,
            score_function=self.score_function,
            expert_bias=self.expert_bias,
        )

    def take_sums(self) -> Tensor:
        """Since the last call, in float64: this rank's part of `LOSSES`, and its tokens for each expert."""
        sums, self._sums = self._sums, None
        empty = torch.zeros(len(LOSSES) + self.num_experts, dtype=torch.float64, device=self.weight.device)
        return empty if sums is None else sums

    @torch.no_grad()
    def balance(self, counts: Tensor) -> None:
        """Moves the expert bias, if there is one, against a whole step's `counts` of tokens."""
        if self.expert_bias is not None:
            self.expert_bias += (
                counts.mean() - counts
            ).sign().float() * self.config.moe_router_bias_update_rate

    def _with_losses(self, weights: Tensor, logits: Tensor, samples: int, counts: Tensor) -> Tensor:
        """Each loss is this rank's share of the micro-batch's."""
        rates = [*map(self.get_aux_loss_coeff, _TYPES), self.config.moe_z_loss_coeff]
        losses = [logits.new_zeros(())] * len(LOSSES)
        if any(rates[:2]):
            # As in Megatron, these count the plain top k, whatever the bias and the groups chose.
            is_top, scores = moe_utils.compute_routing_scores_for_aux_loss(
                logits, self.topk, self.score_function
            )
            by_sample = is_top.view(-1, samples * self.num_experts).sum(0)
            for link in self._sharers:
                link.all_reduce_exact(by_sample)
            if rates[0]:
                losses[0] = self._balance_loss(scores, by_sample.view(samples, -1).sum(0))
            if rates[1]:
                losses[1] = self._balance_loss(scores.view(-1, len(by_sample)), by_sample) / samples
        if rates[2]:
            losses[2] = moe_utils.z_loss_func(logits, 1 / self._parts)
        sums = torch.cat([torch.stack(losses).detach().double(), counts.double()])
        self._sums = sums if self._sums is None else self._sums.add_(sums)
        if terms := [
            loss * (rate * self._context_size) for loss, rate in zip(losses, rates, strict=True) if rate
        ]:
            return moe_utils.MoEAuxLossAutoScaler.apply(weights, sum(terms[1:], terms[0]))
        return weights

    def _balance_loss(self, scores: Tensor, counts: Tensor) -> Tensor:
        tokens = len(scores) * self._parts
        return moe_utils.switch_load_balancing_loss_func(
            scores, counts, tokens, self.topk, self.num_experts, 1.0
        )
