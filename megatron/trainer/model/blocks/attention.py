"""Self-attention with query groups, between its two projections."""

import functools
import math
from dataclasses import dataclass

from megatron.trainer.config.model import ModelConfig
from megatron.trainer.model.blocks.block import (
    Collective,
    HostWork,
    Linear,
    Message,
    Mixer,
    Option,
    context_messages,
    tensor_parallel_messages,
)
from megatron.trainer.model.blocks.norm import Norm
from megatron.trainer.model.blocks.parameter import (
    Fused,
    Parameter,
    Partial,
    Projections,
    Role,
    column_parallel,
    row_parallel,
)
from megatron.trainer.model.blocks.workload import Workload

SINKS = "self_attention.core_attention.softmax_offset"


@dataclass(frozen=True, kw_only=True)
class Attention(Mixer):
    """The rows of `linear_qkv` go group by group: a group's queries, any gates, its key, and its value."""

    kind = "attention"
    follows = (
        Option.CONTEXT_PARALLELISM,
        Option.DOCUMENTS,
        Option.WINDOW,
        Option.BERT,
        Option.TRANSFORMER_ENGINE,
    )

    hidden_size: int
    heads: int
    groups: int
    head_width: int
    window: tuple[int, int] | None = None
    is_causal: bool = True
    is_rotary: bool = False
    has_qkv_bias: bool = True
    has_proj_bias: bool = True
    has_head_norms: bool = True  # on each head's queries and keys
    has_norm_bias: bool = True
    has_gate: bool = False  # on the output
    has_sinks: bool = True
    is_among_experts: bool = False  # whether any of the model's layers has them
    own_rotary: tuple[int, float] | None = None  # the rotated channels and the base, if not the model's

    @classmethod
    def of(cls, model: ModelConfig, window: tuple[int, int] | None) -> "Attention":
        own_base = model.window_rotary_base if window and model.is_rotary else None
        return cls(
            hidden_size=model.hidden_size,
            heads=model.num_attention_heads,
            groups=model.num_query_groups,
            head_width=model.kv_channels,
            window=window,
            is_causal=model.family == "gpt",
            is_rotary=model.is_rotary,
            has_qkv_bias=model.add_bias_linear or model.add_qkv_bias,
            has_proj_bias=model.add_bias_linear or model.add_proj_bias,
            has_head_norms=model.qk_layernorm,
            has_norm_bias=model.normalization == "LayerNorm",
            has_gate=model.attention_output_gate,
            has_sinks=model.has_sinks,
            is_among_experts=bool(model.num_experts),
            own_rotary=(model.rotated_width, own_base) if own_base else None,
        )

    @classmethod
    def example(cls) -> "Attention":
        return cls(hidden_size=1, heads=1, groups=1, head_width=1)

    @property
    def query_width(self) -> int:
        return self.heads * self.head_width

    @property
    def key_width(self) -> int:
        return self.groups * self.head_width

    @property
    def qkv_width(self) -> int:
        return (2 if self.has_gate else 1) * self.query_width + 2 * self.key_width

    @property
    def _projections(self) -> Projections:
        queries = self.query_width // self.groups
        gates = (queries,) if self.has_gate else ()
        return Projections(Fused.QKV, (queries, *gates, self.head_width, self.head_width), self.head_width)

    def parameters(self) -> list[Parameter]:
        hidden = self.hidden_size
        entries = []
        if self.has_sinks:
            entries.append(Parameter(SINKS, Role.BIAS, (self.heads,), tp_axis=0))
        entries += row_parallel(
            "self_attention.linear_proj", outputs=hidden, inputs=self.query_width, has_bias=self.has_proj_bias
        )
        entries += column_parallel(
            "self_attention.linear_qkv",
            outputs=self.qkv_width,
            inputs=hidden,
            has_bias=self.has_qkv_bias,
            projections=self._projections,
        )
        if self.has_head_norms:
            for module in ("self_attention.q_layernorm", "self_attention.k_layernorm"):
                norm = Norm(
                    module=module,
                    width=self.head_width,
                    has_bias=self.has_norm_bias,
                    partial=Partial.BY_HEADS,
                )
                entries += norm.parameters()
        return entries

    def module_options(self) -> dict[str, object]:
        return {"has_sinks": self.has_sinks, "own_rotary": self.own_rotary}

    def linears(self, work: Workload) -> list[Linear]:
        return [
            Linear(outputs=self.qkv_width // work.tp, inputs=self.hidden_size),
            Linear(outputs=self.hidden_size, inputs=self.query_width // work.tp),
        ]

    def mixing_flops(self, work: Workload) -> int:
        pairs = scores_in_sample(self.window, self.is_causal, work.seq_length)
        return work.samples * 4 * pairs * self.query_width // (work.tp * work.cp)

    def kept_bytes(self, work: Workload) -> int:
        normed_input = work.stream_tokens * self.hidden_size * work.operand_bytes
        if self.groups >= work.tp:  # or else the norm is called
            normed_input -= work.spared_norm_bytes(self.hidden_size)
        return normed_input + work.tokens * (self._projection_input_bytes(work) + self._core_bytes(work))

    def messages(self, work: Workload) -> list[Message]:
        widths = self._exchanged_width(work), self.query_width // work.tp
        exchanges = context_messages(work, widths, work.recomputes_mixing)
        return tensor_parallel_messages(work, work.tokens, self.hidden_size) + exchanges + self._sharing(work)

    def host_work(self, work: Workload) -> HostWork:
        return HostWork(
            rotations=int(self.is_rotary),
            packed_attentions=int(self._is_packed(work)),
            context_exchanges=int(work.cp > 1),
        )

    def _sharing(self, work: Workload) -> list[Message]:
        """With more TP ranks than groups, they gather the QKV linear's output."""
        if self.groups >= work.tp:
            return []
        qkv = functools.partial(Message, link="vocab", rows=work.tokens, width=self.qkv_width)
        return [
            qkv(collective=Collective.ALL_GATHER, forward=1, backward=0),
            qkv(collective=Collective.REDUCE_SCATTER, forward=0, backward=1),
        ]

    def _own_groups(self, work: Workload) -> int:
        return max(self.groups // work.tp, 1)

    def _projection_input_bytes(self, work: Workload) -> int:
        """For one token. The projection shares attention's own output wherever it can cast that again."""
        if self.has_gate:  # with the two factors of its input
            return self.query_width // work.tp * (work.operand_bytes + 2 * work.value_bytes)
        has_own_copy = (work.recomputes_mixing or work.cp > 1) and not work.recomputes_linear_inputs
        if has_own_copy:
            return self.query_width // work.tp * work.operand_bytes
        spares_launch = work.in_fp8 and work.saves_fp8 and not self.is_among_experts
        if work.recomputes_linear_inputs or not spares_launch:
            return self.query_width // work.tp * work.value_bytes
        keeps_copies = self._is_packed(work) and work.samples > 1  # which `_core_bytes` counts
        output_bytes = 0 if keeps_copies else work.value_bytes
        return self.query_width // work.tp * (work.operand_bytes + output_bytes)

    def _core_bytes(self, work: Workload) -> int:
        """What attention itself, and the norms of the heads, keep of one token."""
        queries = self.query_width // work.tp
        keys = self._own_groups(work) * self.head_width
        qkv = (2 if self.has_gate else 1) * queries + 2 * keys
        queries_and_keys = queries + keys
        if work.cp > 1 and not work.recomputes_mixing:
            values = self._exchanged_width(work) + queries  # what came over the link, and the output
            if self.has_head_norms:
                values += qkv
            return values * work.value_bytes
        values = qkv
        if self._is_packed(work) and work.samples > 1 and not work.recomputes_mixing:
            values += queries  # it keeps copies that go sample by sample, its output among them
        elif self.is_rotary and not work.is_fused and self.groups >= work.tp:
            values += queries_and_keys  # the rotated ones are copies
        if self.has_head_norms:
            values += queries_and_keys  # the norms' inputs, beside their results
        return values * work.value_bytes

    def _is_packed(self, work: Workload) -> bool:
        """BERT's padding ends a document in each sample."""
        return work.packs_samples or self.has_sinks or not self.is_causal

    def _exchanged_width(self, work: Workload) -> int:
        """Of a token's queries, keys and values on the CP link. Each rank that needs a key gets a copy."""
        groups = self._own_groups(work)
        copies = work.cp // math.gcd(groups, work.cp)
        return self.query_width // work.tp + 2 * copies * groups * self.head_width


def scores_in_sample(window: tuple[int, int] | None, is_causal: bool, length: int) -> int:
    """Of one head. A sample counts as one document, since the flags do not give their sizes."""
    left, right = window or (-1, -1)
    return _pairs_within(left, length) + (0 if is_causal else _pairs_within(right, length))


def _pairs_within(reach: int, length: int) -> int:
    """Of a query and a key at most `reach` tokens to one side of it, or at any distance for -1."""
    reach = length if reach < 0 else min(reach, length)
    return reach * length - reach * reach // 2
