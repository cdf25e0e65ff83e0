"""The mixer "delta_net": Qwen3.5's gated DeltaNet, between an FP8 linear on each side.

Only the first linear's output is kept. The backward pass computes all between the two again, because the rule's
intermediate values are many times as large. Megatron's own needs flash-linear-attention, and sends outside our links.
"""

import functools

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn
from torch.nn import functional

from fp8.kernels.tensor_cores import target_of
from fp8.mcore.blocks.block import LayerCall, LayerSettings, call_mixer, with_options
from fp8.mcore.blocks.known import Known
from fp8.mcore.blocks.linear_residual import linear_residual
from fp8.mcore.blocks.norm_linear import norm_linear
from fp8.mcore.blocks.stream import Stream
from fp8.mcore.layers.delta_rule import DeltaInputs, delta_rule
from fp8.mcore.layers.documents import edges_in, places_in_documents
from fp8.mcore.parallel.context import columns_to_heads, own_heads, to_tokens


class DeltaNet(nn.Module):
    """The rows of `in_proj` go key head by key head: its query and key, and its value heads' values, gates, rates and
    decays. Those of `conv_weight` are the first three of these.
    """

    def __init__(
        self,
        config: TransformerConfig,
        *,
        layer: LayerSettings,
        key_heads: int,
        value_heads: int,
        key_width: int,
        value_width: int,
        conv_tokens: int,
        **unused: object,
    ) -> None:
        super().__init__()
        self._context = layer.links.cp
        self._target = layer.links.target
        self._eps = config.layernorm_epsilon
        self._values_per_key = value_heads // key_heads
        values = self._values_per_key * value_width
        self._convolved_widths = [key_width, key_width, values]
        self._widths = [sum(self._convolved_widths), values, self._values_per_key, self._values_per_key]

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, dtype=config.params_dtype))

        tp = config.tensor_model_parallel_size
        self.conv_weight = parameter(key_heads // tp * self._widths[0], conv_tokens)
        self.A_log = parameter(value_heads // tp)
        self.dt_bias = parameter(value_heads // tp)
        self.out_gain = parameter(value_width)
        usual = {"config": config, "init_method": config.init_method, "bias": False}
        self.in_proj = layer.column()(config.hidden_size, key_heads * sum(self._widths), **usual)
        self.linear_proj = layer.row()(value_heads * value_width, config.hidden_size, **usual)

    def forward(
        self, hidden_states: Tensor, attention_mask: Tensor | None, **unused: object
    ) -> tuple[Tensor, Tensor | None]:
        projected, _ = self.in_proj(hidden_states)
        return self.linear_proj(self.mix(projected, attention_mask))

    def mix(self, projected: Tensor, attention_mask: Tensor | None) -> Tensor:
        if self._context is not None:
            projected = columns_to_heads(projected, self._context)
        mixed = functools.partial(self._mixed, edges=edges_in(attention_mask, *projected.shape[:2]))
        out = tensor_parallel.checkpoint(mixed, False, projected) if self.training else mixed(projected)
        return out if self._context is None else to_tokens(out, self._context)

    def _mixed(self, projected: Tensor, edges: tuple[int, ...]) -> Tensor:
        """From [s, b, n] to [s, b, value heads x their width]. Inside, tensors are [b, s, heads, n]."""
        by_key_head = projected.transpose(0, 1).unflatten(2, (-1, sum(self._widths)))
        raw, gate, rate, decay = by_key_head.split(self._widths, 3)
        query, key, value = functional.silu(self._convolved(raw, edges)).split(self._convolved_widths, 3)
        speed = own_heads(self.A_log, self._context).float().exp()
        time_step = functional.softplus(decay.flatten(2).float() + own_heads(self.dt_bias, self._context))
        inputs = DeltaInputs(
            query=query.repeat_interleave(self._values_per_key, 2),
            key=key.repeat_interleave(self._values_per_key, 2),
            value=value.reshape(*time_step.shape, -1),
            log_decay=-speed * time_step,
            rate=rate.flatten(2).float().sigmoid(),
        )
        out = delta_rule(inputs, edges, projected.dtype, self._target or target_of(projected.device)).float()
        normed = functional.rms_norm(out, self.out_gain.shape, self.out_gain.float(), self._eps)
        gated = normed.flatten(2) * functional.silu(gate.flatten(2).float())
        return gated.transpose(0, 1).to(projected.dtype).contiguous()

    def _convolved(self, x: Tensor, edges: tuple[int, ...]) -> Tensor:
        """In FP32, each channel over a token and the few before it in its document."""
        samples, length = x.shape[:2]
        places = places_in_documents(edges, samples, x.device)[..., None, None]
        weights = own_heads(self.conv_weight, self._context).float().view(*x.shape[2:], -1).unbind(2)
        padded = functional.pad(x.float(), (0, 0, 0, 0, len(weights) - 1, 0))
        total = padded[:, -length:] * weights[-1]
        for back in range(1, len(weights)):
            earlier = padded[:, -length - back : -back].masked_fill(places < back, 0)
            total = total.addcmul(earlier, weights[-1 - back])
        return total


_DELTA_NET = Known(DeltaNet)


def build(layer: LayerSettings) -> type[nn.Module]:
    return with_options(DeltaNet, layer=layer, **layer.mixer_options)


def fused(stream: Stream, norm: nn.Module, mixer: nn.Module, call: LayerCall) -> None:
    if not _DELTA_NET.matches(mixer):
        call_mixer(stream, norm, mixer, call)
        return
    norm_linear(stream, norm, mixer.in_proj)
    (projected,) = stream.run()
    stream.branch = mixer.mix(projected, call.attention_mask)
    linear_residual(stream, mixer.linear_proj)
