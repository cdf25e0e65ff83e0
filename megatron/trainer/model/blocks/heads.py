"""What follows the last norm: the logits with their loss, and BERT's two small heads."""

from dataclasses import dataclass

from megatron.trainer.model.blocks.block import Block, Collective, Linear, Message
from megatron.trainer.model.blocks.norm import Norm
from megatron.trainer.model.blocks.parameter import Parameter, Partial, Role, replicated
from megatron.trainer.model.blocks.workload import Workload

OUTPUT_WEIGHT = "output_layer.weight"
OUTPUT_BIAS = "output_layer.bias"


@dataclass(frozen=True, kw_only=True)
class OutputLayer(Block):
    """The logits, which TP divides by the vocabulary, and their cross-entropy."""

    kind = "output_layer"

    hidden_size: int
    vocab_rows: int
    is_tied: bool = False  # to the embedding, which then lists the weight
    has_bias: bool = True

    @classmethod
    def example(cls) -> "OutputLayer":
        return cls(hidden_size=1, vocab_rows=1)

    def parameters(self) -> list[Parameter]:
        entries = []
        if not self.is_tied:
            shape = (self.vocab_rows, self.hidden_size)
            entries.append(Parameter(OUTPUT_WEIGHT, Role.MATRIX, shape, tp_axis=0, has_vocab_rows=True))
        if self.has_bias:
            entries.append(
                Parameter(OUTPUT_BIAS, Role.BIAS, (self.vocab_rows,), tp_axis=0, has_vocab_rows=True)
            )
        return entries

    def linears(self, work: Workload) -> list[Linear]:
        is_tiled = work.loss_tiles > 1
        return [Linear(outputs=self.vocab_rows // work.tp, inputs=self.hidden_size, is_repeated=is_tiled)]

    def kept_bytes(self, work: Workload) -> int:
        return work.stream_tokens * self.hidden_size * work.value_bytes + self.logits_bytes(work)

    def logits_bytes(self, work: Workload) -> int:
        """Of one tile. The gradient of wider logits is copied to the activations' type."""
        value_bytes = work.value_bytes + (4 if work.widens_logits else 0)
        return work.tokens * (self.vocab_rows // work.tp) // work.loss_tiles * value_bytes

    def messages(self, work: Workload) -> list[Message]:
        repeats = 1 if work.loss_tiles > 1 else 0  # backward runs each tile forward again

        def stream(collective: Collective, forward: int, backward: int) -> Message:
            return Message(
                link="vocab",
                collective=collective,
                rows=work.tokens,
                width=self.hidden_size,
                forward=forward,
                backward=backward,
            )

        # For each token: its largest logit, the softmax's denominator, and its label's logit.
        statistics = Message(
            link="vocab",
            collective=Collective.ALL_REDUCE,
            rows=work.tokens,
            width=3,
            value_bytes=4,
            backward=repeats,
        )
        # The objective sees whole samples.
        losses = Message(
            link="cp",
            collective=Collective.ALL_GATHER,
            rows=work.tokens * work.cp,
            width=1,
            value_bytes=4,
            backward=0,
        )
        if not work.sequence_parallel:
            return [statistics, losses, stream(Collective.ALL_REDUCE, forward=0, backward=1)]
        return [
            statistics,
            losses,
            stream(Collective.ALL_GATHER, forward=1, backward=1 + repeats),
            stream(Collective.REDUCE_SCATTER, forward=0, backward=1),
        ]


@dataclass(frozen=True, kw_only=True)
class MaskedWordHead(Block):
    """BERT's linear, GELU and norm before the logits. Its costs are a small part of one layer's, and left out."""

    kind = "masked_word_head"

    norm: Norm

    @classmethod
    def example(cls) -> "MaskedWordHead":
        return cls(norm=Norm(module="lm_head.layer_norm", width=1, has_bias=True))

    def parameters(self) -> list[Parameter]:
        width = self.norm.width
        dense = replicated("lm_head.dense", outputs=width, inputs=width, partial=Partial.BY_TOKENS)
        return dense + self.norm.parameters()


@dataclass(frozen=True, kw_only=True)
class SentenceOrderHead(Block):
    """BERT's two logits for each sample, from its first token."""

    kind = "sentence_order_head"

    hidden_size: int

    @classmethod
    def example(cls) -> "SentenceOrderHead":
        return cls(hidden_size=1)

    def parameters(self) -> list[Parameter]:
        hidden = self.hidden_size
        pooler = replicated("pooler.dense", outputs=hidden, inputs=hidden, partial=Partial.NEVER)
        return pooler + replicated("binary_head", outputs=2, inputs=hidden, partial=Partial.NEVER)

    def messages(self, work: Workload) -> list[Message]:
        if not work.sequence_parallel:
            return []
        first_tokens = Message(
            link="vocab",
            collective=Collective.ALL_REDUCE,
            rows=work.samples,
            width=self.hidden_size,
            backward=0,
        )
        return [first_tokens]
