"""The MLP "experts": Megatron Core's mixture-of-experts layer, with our router, dispatcher and FP8 experts.

A fused layer calls it. The experts' two linears and their activation run as one function if all three are known.
A rank's experts are one tall matrix, so casts, shards and buckets treat them as any weight.
"""

import dataclasses
import functools
from collections.abc import Callable

import torch
from megatron.core.transformer.moe import shared_experts
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from fp8.formats import E4M3
from fp8.grouped_gemm import Groups, token_unit
from fp8.kernels.tensor_cores import target_of
from fp8.matmuls import FP8Matmuls, Matmuls
from fp8.mcore.blocks.activation import HasActivation, activate, expert_production_of
from fp8.mcore.blocks.block import LayerSettings, with_options
from fp8.mcore.blocks.known import GLOBAL_HOOKS, Known
from fp8.mcore.blocks.mlp import linears
from fp8.mcore.layers.adapters import Adapter
from fp8.mcore.layers.expert_passes import (
    Arriving,
    Combine,
    Dispatch,
    ExpertPass,
    FusedExperts,
    StackedProduct,
    StackPass,
    WeighedActivation,
)
from fp8.mcore.layers.router import Router
from fp8.mcore.layers.saving import as_rows
from fp8.mcore.parallel.dispatcher import MESSAGE_BLOCK, Routes
from fp8.mcore.parallel.links import Links
from fp8.plain_matmuls import PlainMatmuls
from fp8.recipes import Recipe
from fp8.scaling import DEFAULT_RECIPE


def build(layer: LayerSettings) -> type[nn.Module]:
    if not layer.config.num_moe_experts:
        raise ValueError("a layer with experts needs config.num_moe_experts")
    experts = with_options(
        Experts,
        links=layer.links,
        recipe=layer.recipe,
        cache_weights=layer.cache_weights,
        rebuild_input=layer.rebuild_inputs,
    )
    parts = MoESubmodules(
        experts=experts,
        shared_experts=with_options(SharedExpertMLP, submodules=linears(layer)),
        router=with_options(Router, tensor=layer.links.vocab, context=layer.links.cp),
    )
    return with_options(ExpertLayer, submodules=parts)


def expert_recipe(recipe: Recipe) -> Recipe:
    """torch's grouped GEMM takes only E4M3, whose range leaves no room for the errors of a delayed scale."""
    name = DEFAULT_RECIPE if recipe.scaling.delayed else recipe.name
    return dataclasses.replace(recipe, name=name, gradient_format=E4M3)


class SharedExpertMLP(shared_experts.SharedExpertMLP, HasActivation):
    pass


class ExpertLayer(MoELayer):
    def forward(
        self, hidden_states: Tensor, *unused: object, padding_mask: Tensor | None = None, **others: object
    ) -> tuple[Tensor, None]:
        tokens = as_rows(hidden_states)
        weights, chosen, counts = self.router(hidden_states, padding_mask)
        meanwhile = functools.partial(self.shared_experts, hidden_states) if self.use_shared_expert else None
        routed, shared = self.experts(tokens, weights, chosen, counts, meanwhile=meanwhile)
        routed = routed.view(hidden_states.shape)
        return routed if shared is None else routed + shared, None


class StackedLinear(nn.Module):
    """The weights of a rank's experts, one below the other. Their values are left for the owner to write."""

    def __init__(self, inputs: int, outputs: int, config: TransformerConfig, matmuls: Matmuls) -> None:
        """`outputs` counts those of all the experts."""
        super().__init__()
        dtype = config.params_dtype
        self.matmuls = matmuls
        self.lora: Adapter | None = None
        self.weight = nn.Parameter(torch.empty(outputs, inputs, dtype=dtype))
        self.bias = nn.Parameter(torch.zeros(outputs, dtype=dtype)) if config.add_bias_linear else None

    def new_pass(self, groups: Groups) -> StackPass:
        return StackPass(
            matmuls=self.matmuls,
            weight=self.weight,
            bias=self.bias,
            groups=groups,
            training=self.training,
            has_backward=torch.is_grad_enabled(),
            fast_accumulate=isinstance(self.matmuls, FP8Matmuls) and self.matmuls.is_fast,
        )

    def forward(self, x: Tensor, groups: Groups) -> Tensor:
        """[rows, inputs], which lie expert by expert as `groups` says, times their experts' weights, plus the bias."""
        linear = self.new_pass(groups)
        y = StackedProduct.apply(linear, x, linear.weight, linear.bias)
        return y if self.lora is None else self.lora(x, y, groups)


_STACKED = Known(StackedLinear)


class Experts(HasActivation):
    """Without a `recipe` the GEMMs are not FP8; the links choose for themselves."""

    def __init__(
        self,
        count: int,
        config: TransformerConfig,
        *,
        links: Links,
        recipe: Recipe | None,
        cache_weights: bool,
        rebuild_input: bool,
        **unused: object,  # names and groups, which vary between Megatron Core's versions
    ) -> None:
        super().__init__()
        if links.ep_dispatch is None or links.ep_combine is None:
            raise ValueError("experts need links that were created with experts=True")
        if config.perform_initialization:
            raise ValueError(
                "experts leave their weights for the trainer to write; set perform_initialization=False"
            )
        self.config = config
        self.activation_func = config.activation_func
        self._dispatch = links.ep_dispatch
        self._combine = links.ep_combine
        self._target = links.target
        self._block = None if recipe is None else expert_recipe(recipe).activation_block
        self._rebuild = rebuild_input and recipe is not None

        def matmuls() -> Matmuls:
            if recipe is None:
                return PlainMatmuls(links.target, cache_weights)
            return FP8Matmuls(expert_recipe(recipe), links.target, exclusive=True)

        width = config.moe_ffn_hidden_size // config.expert_tensor_parallel_size
        expanded = 2 * width if config.gated_linear_unit else width
        self.linear_fc1 = StackedLinear(config.hidden_size, count * expanded, config, matmuls())
        self.linear_fc2 = StackedLinear(width, count * config.hidden_size, config, matmuls())

    @property
    def outlier_channels(self) -> Tensor | None:
        """Of the first linear."""
        matmuls = getattr(self.linear_fc1, "matmuls", None)
        return matmuls.outlier_channels if isinstance(matmuls, FP8Matmuls) else None

    def forward(
        self,
        x: Tensor,
        weights: Tensor,
        chosen: Tensor,
        counts: Tensor,
        meanwhile: Callable[[], Tensor] | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """For [tokens, h], the weighted sum of the experts that a `Router` chose.

        The second result is that of `meanwhile`, which runs while the tokens travel. The transfers are the same
        whether or not the parts are fused, so a hook on one rank alone does no harm.
        """
        config = self.config
        routes = Routes(
            chosen,
            counts,
            self._dispatch,
            self._combine,
            parts=config.expert_tensor_parallel_size,
            unit=token_unit(self._block),
        )
        groups = Groups(routes.ends, routes.device_ends, x.dtype, self._target or target_of(x.device))
        fc1 = self.linear_fc1
        fc2 = self.linear_fc2
        are_plain = all(_STACKED.matches(fc) and fc.lora is None for fc in (fc1, fc2))
        are_known = are_plain and not any(GLOBAL_HOOKS)
        kind = expert_production_of(self) if are_known else None
        channels = self.outlier_channels
        keeps_messages = kind is not None and self._block == MESSAGE_BLOCK and channels is None

        # One for each copy of a token.
        weights = weights[..., None].expand(-1, -1, routes.copies // weights.shape[1]).reshape(-1, 1)
        arriving = Arriving(
            tokens=routes.send_operand(x.detach()) if keeps_messages else routes.send(x.detach()),
            weights=routes.send_weights(weights.detach()),
        )
        if channels is not None and routes.rounds_tokens:
            arriving.outliers = channels, routes.send_exact(x.detach().index_select(1, channels))
        other = None if meanwhile is None else meanwhile()

        if kind is None:
            rows, row_weights = Dispatch.apply(routes, arriving, x, weights)
            results = fc2(activate(self, fc1(rows, groups)), groups)
            return Combine.apply(routes, (results * row_weights).to(x.dtype)), other
        experts = ExpertPass(
            routes=routes,
            fc1=fc1.new_pass(groups),
            fc2=fc2.new_pass(groups),
            activation=WeighedActivation(kind, config.activation_func_clamp_value, config.glu_linear_offset),
            keeps_messages=keeps_messages,
            rebuild_activation=self._rebuild,
        )
        parameters = experts.fc1.weight, experts.fc1.bias, experts.fc2.weight, experts.fc2.bias
        return FusedExperts.apply(experts, arriving, x, weights, *parameters), other
