"""The mixer "latent_attention": DeepSeek's attention, whose queries, keys and values come from narrow latents.

One linear makes both latents, and the rotated channels that all heads' keys share. Each TP rank holds it whole, so
under sequence parallelism only the latents are gathered. Megatron's own needs Transformer Engine, and sends outside
our links.
"""

import functools
from collections.abc import Callable

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from fp8.mcore.blocks.block import LayerCall, LayerSettings, call_mixer, with_options
from fp8.mcore.blocks.known import Known
from fp8.mcore.blocks.linear_residual import linear_residual
from fp8.mcore.blocks.norm_linear import norm_linear
from fp8.mcore.blocks.stream import Stream
from fp8.mcore.layers.attention import Attention
from fp8.mcore.layers.norm import Norm
from fp8.mcore.layers.rotary import magnitude_of
from fp8.mcore.layers.vocabulary import share_with_ranks

_Expand = Callable[[nn.Module, nn.Module, Tensor], Tensor]  # takes a latent through a norm and a linear


class LatentAttention(nn.Module):
    """A head's query and key have `plain_width` channels, and then `rotated_width` in neighbouring pairs.

    With a `query_rank` of 0 the queries come straight from the input.
    """

    def __init__(
        self,
        config: TransformerConfig,
        *,
        layer: LayerSettings,
        query_rank: int,
        key_value_rank: int,
        plain_width: int,
        rotated_width: int,
        value_width: int,
        norm_epsilon: float,
        **unused: object,
    ) -> None:
        super().__init__()
        self.config = config
        self.has_query_latent = query_rank > 0
        self._link = layer.links.vocab
        self._latent_widths = [query_rank, key_value_rank, rotated_width]
        self._plain_width = plain_width
        self._rotated_width = rotated_width
        self._value_width = value_width

        def norm(width: int) -> nn.Module:
            return Norm(config, width, norm_epsilon) if config.qk_layernorm else nn.Identity()

        hidden = config.hidden_size
        heads = config.num_attention_heads
        queries = heads * (plain_width + rotated_width)
        usual = {"config": config, "init_method": config.init_method, "bias": False}
        self.linear_down_proj = layer.whole()(hidden, sum(self._latent_widths), **usual)
        if self.has_query_latent:
            self.q_layernorm = norm(query_rank)
        self.linear_q_up_proj = layer.column()(query_rank or hidden, queries, **usual)
        self.kv_layernorm = norm(key_value_rank)
        self.linear_kv_up_proj = layer.column()(key_value_rank, heads * (plain_width + value_width), **usual)
        self.core_attention = Attention(
            config,
            AttnMaskType.causal,
            window=layer.window,
            softmax_scale=config.softmax_scale or (plain_width + rotated_width) ** -0.5,
            target=layer.links.target,
            context=layer.links.cp,
        )
        self.linear_proj = layer.row()(heads * value_width, hidden, **usual)

    def forward(
        self, hidden_states: Tensor, attention_mask: Tensor | None, rotary_pos_emb: Tensor, **unused: object
    ) -> tuple[Tensor, Tensor | None]:
        latents, _ = self.linear_down_proj(hidden_states)
        queries = None if self.has_query_latent else self.linear_q_up_proj(hidden_states)[0]
        return self.linear_proj(
            self.mix(latents, queries, attention_mask, angles=rotary_pos_emb, expand=_called)
        )

    def mix(
        self, latents: Tensor, queries: Tensor | None, mask: Tensor | None, *, angles: Tensor, expand: _Expand
    ) -> Tensor:
        """Returns [s, b, this rank's heads x the values' width]."""
        config = self.config
        plain_width = self._plain_width
        key_width = plain_width + self._rotated_width
        value_width = self._value_width
        query_latent, latent, shared_key = latents.split(self._latent_widths, 2)
        if queries is None:
            queries = expand(self.q_layernorm, self.linear_q_up_proj, query_latent.contiguous())
        keys_and_values = expand(self.kv_layernorm, self.linear_kv_up_proj, latent.contiguous())
        shared_key = share_with_ranks(shared_key.contiguous(), self._link, gather=config.sequence_parallel)

        turns = _turns(angles, magnitude_of(config))
        query, query_pairs = queries.unflatten(2, (-1, key_width)).split(
            [plain_width, self._rotated_width], 3
        )
        key, value = keys_and_values.unflatten(2, (query.shape[2], -1)).split([plain_width, value_width], 3)
        key_pairs = _turned(shared_key[:, :, None], turns).expand_as(query_pairs)
        # Most kernels want all three equally wide.
        width = max(key_width, value_width)
        heads = (
            _joined([query, _turned(query_pairs, turns)], width),
            _joined([key, key_pairs], width),
            _joined([value], width),
        )
        if config.recompute_granularity == "selective" and self.training:
            out = tensor_parallel.checkpoint(self.core_attention, False, *heads, mask)
        else:
            out = self.core_attention(*heads, mask)
        return out.unflatten(2, (-1, width))[..., :value_width].flatten(2)


_LATENT_ATTENTION = Known(LatentAttention)


def build(layer: LayerSettings) -> type[nn.Module]:
    return with_options(LatentAttention, layer=layer, **layer.mixer_options)


def fused(stream: Stream, norm: nn.Module, attention: nn.Module, call: LayerCall) -> None:
    if not _LATENT_ATTENTION.matches(attention):
        call_mixer(stream, norm, attention, call)
        return
    queries = None
    if attention.has_query_latent:
        norm_linear(stream, norm, attention.linear_down_proj)
        (latents,) = stream.run()
    else:  # two linears read the norm's result
        stream.run()
        normed = norm(stream.residual)
        latents, _ = attention.linear_down_proj(normed)
        queries, _ = attention.linear_q_up_proj(normed)
    assert call.rotary_pos_emb is not None
    stream.branch = attention.mix(
        latents, queries, call.attention_mask, angles=call.rotary_pos_emb, expand=_fused
    )
    linear_residual(stream, attention.linear_proj)


def _called(norm: nn.Module, linear: nn.Module, latent: Tensor) -> Tensor:
    return linear(norm(latent))[0]


def _fused(norm: nn.Module, linear: nn.Module, latent: Tensor) -> Tensor:
    stream = Stream(latent, dropout=0.0)
    norm_linear(stream, norm, linear)
    return stream.run()[0]


@functools.lru_cache(maxsize=4)
def _turns(angles: Tensor, magnitude: float) -> Tensor:
    """Complex [s, 1, 1, pairs]. All layers, and all micro-batches of one length, get the same `angles`."""
    with torch.inference_mode(False), torch.no_grad():
        half = angles.float().chunk(2, 3)[0]
        return torch.view_as_complex(torch.stack([half.cos(), half.sin()], 4) * magnitude)


def _turned(x: Tensor, turns: Tensor) -> Tensor:
    pairs = x.to(torch.float32, copy=True, memory_format=torch.contiguous_format).unflatten(3, (-1, 2))
    return torch.view_as_real(torch.view_as_complex(pairs) * turns).flatten(3).to(x.dtype)


def _joined(parts: list[Tensor], width: int) -> Tensor:
    """With zeros up to that width."""
    missing = width - sum(part.shape[3] for part in parts)
    if missing:
        parts = [*parts, parts[0].new_zeros(()).expand(*parts[0].shape[:3], missing)]
    return torch.cat(parts, 3)
