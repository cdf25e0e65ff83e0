"""DeepSeek's attention, whose queries, keys and values come from narrow latents."""

from dataclasses import dataclass

from megatron.trainer.config.model import ModelConfig
from megatron.trainer.model.blocks.attention import scores_in_sample
from megatron.trainer.model.blocks.block import (
    Collective,
    HostWork,
    Linear,
    Message,
    Mixer,
    Option,
    column_messages,
    context_messages,
    row_messages,
    whole,
)
from megatron.trainer.model.blocks.norm import Norm
from megatron.trainer.model.blocks.parameter import (
    Fused,
    Parameter,
    Projections,
    column_parallel,
    row_parallel,
    whole_linear,
)
from megatron.trainer.model.blocks.workload import Workload


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Mixer):
    """The rows of `linear_down_proj` give the queries' latent, the keys' and values', and the rotated key."""

    kind = "latent_attention"
    follows = (Option.CONTEXT_PARALLELISM, Option.DOCUMENTS, Option.WINDOW)

    hidden_size: int
    heads: int
    query_rank: int  # 0 if the queries come straight from the input
    key_value_rank: int
    plain_width: int  # of a head's query and key, before the rotated channels
    rotated_width: int
    value_width: int
    window: tuple[int, int] | None = None
    has_norms: bool = True  # on the latents
    has_norm_bias: bool = True
    norm_epsilon: float = 0.0

    @classmethod
    def of(cls, model: ModelConfig, window: tuple[int, int] | None) -> "LatentAttention":
        return cls(
            hidden_size=model.hidden_size,
            heads=model.num_attention_heads,
            query_rank=model.q_lora_rank or 0,
            key_value_rank=model.kv_lora_rank,
            plain_width=model.qk_head_dim,
            rotated_width=model.qk_pos_emb_head_dim,
            value_width=model.v_head_dim,
            window=window,
            has_norms=model.qk_layernorm,
            has_norm_bias=model.normalization == "LayerNorm",
            norm_epsilon=model.latent_norm_epsilon,
        )

    @classmethod
    def example(cls) -> "LatentAttention":
        return cls(
            hidden_size=1,
            heads=1,
            query_rank=1,
            key_value_rank=1,
            plain_width=1,
            rotated_width=2,
            value_width=1,
        )

    @property
    def key_width(self) -> int:
        return self.plain_width + self.rotated_width

    @property
    def padded_width(self) -> int:
        """Of a head in attention's kernel, for its queries, keys and values alike."""
        return max(self.key_width, self.value_width)

    def parameters(self) -> list[Parameter]:
        hidden = self.hidden_size
        latents = (self.query_rank, self.key_value_rank + self.rotated_width)
        down = Projections(Fused.LINEARS, latents) if self.query_rank else None
        entries = [
            whole_linear(
                "self_attention.linear_down_proj", outputs=self._latents, inputs=hidden, projections=down
            )
        ]
        if self.query_rank:
            entries += self._norm("q_layernorm", self.query_rank)
        entries += column_parallel(
            "self_attention.linear_q_up_proj",
            outputs=self._queries,
            inputs=self._query_inputs,
            has_bias=False,
            projections=Projections(Fused.LATENT_HEADS, (self.plain_width, self.rotated_width)),
        )
        entries += self._norm("kv_layernorm", self.key_value_rank)
        entries += column_parallel(
            "self_attention.linear_kv_up_proj",
            outputs=self._keys_and_values,
            inputs=self.key_value_rank,
            has_bias=False,
            projections=Projections(Fused.LATENT_HEADS, (self.plain_width, self.value_width)),
        )
        values = self.heads * self.value_width
        return entries + row_parallel(
            "self_attention.linear_proj", outputs=hidden, inputs=values, has_bias=False
        )

    def module_options(self) -> dict[str, object]:
        names = (
            "query_rank",
            "key_value_rank",
            "plain_width",
            "rotated_width",
            "value_width",
            "norm_epsilon",
        )
        return {name: getattr(self, name) for name in names}

    def linears(self, work: Workload) -> list[Linear]:
        return [
            whole(work, outputs=self._latents, inputs=self.hidden_size),
            Linear(outputs=self._queries // work.tp, inputs=self._query_inputs),
            Linear(outputs=self._keys_and_values // work.tp, inputs=self.key_value_rank),
            Linear(outputs=self.hidden_size, inputs=self.heads * self.value_width // work.tp),
        ]

    def mixing_flops(self, work: Workload) -> int:
        """Without the padding."""
        scores = work.samples * self.heads * scores_in_sample(self.window, True, work.seq_length)
        return 2 * scores * (self.key_width + self.value_width) // (work.tp * work.cp)

    def kept_bytes(self, work: Workload) -> int:
        latents = self.query_rank + self.key_value_rank
        operands = self.hidden_size + latents
        if work.in_fp8 and not self.query_rank:  # two linears each cast the input
            operands += self.hidden_size
        before_heads = operands * work.operand_bytes
        if self.has_norms:
            before_heads += work.cast_input_bytes(self.query_rank)
            before_heads += work.cast_input_bytes(self.key_value_rank)
        spared = work.spared_norm_bytes(self.hidden_size) if self.query_rank else 0  # or else it is called
        heads = self.heads // work.tp
        padded_tensors = 3 if work.recomputes_mixing else 4  # queries, keys and values, and the output
        of_heads = heads * (
            padded_tensors * self.padded_width * work.value_bytes + self.value_width * work.operand_bytes
        )
        return work.stream_tokens * before_heads + work.tokens * of_heads - spared

    def messages(self, work: Workload) -> list[Message]:
        def shared_key(collective: Collective, forward: int, backward: int) -> Message:
            return Message(
                link="vocab",
                collective=collective,
                rows=work.tokens,
                width=self.rotated_width,
                forward=forward,
                backward=backward,
            )

        messages = column_messages(work, self._query_inputs) + column_messages(work, self.key_value_rank)
        messages += row_messages(work, self.hidden_size)
        if work.sequence_parallel:
            messages.append(shared_key(Collective.ALL_GATHER, forward=1, backward=0))
            messages.append(shared_key(Collective.REDUCE_SCATTER, forward=0, backward=1))
        else:
            messages.append(shared_key(Collective.ALL_REDUCE, forward=0, backward=1))
        width = self.heads // work.tp * self.padded_width
        return messages + context_messages(work, (3 * width, width), work.recomputes_mixing)

    def host_work(self, work: Workload) -> HostWork:
        return HostWork(
            rotations=1, packed_attentions=int(work.packs_samples), context_exchanges=int(work.cp > 1)
        )

    @property
    def _latents(self) -> int:
        return self.query_rank + self.key_value_rank + self.rotated_width

    @property
    def _query_inputs(self) -> int:
        return self.query_rank or self.hidden_size

    @property
    def _queries(self) -> int:
        return self.heads * self.key_width

    @property
    def _keys_and_values(self) -> int:
        return self.heads * (self.plain_width + self.value_width)

    def _norm(self, name: str, width: int) -> list[Parameter]:
        norm = Norm(module=f"self_attention.{name}", width=width, has_bias=self.has_norm_bias)
        return norm.parameters() if self.has_norms else []
