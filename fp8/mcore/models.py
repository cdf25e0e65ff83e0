"""Megatron Core's GPT and BERT, with every collective on a `Link`. No other file knows its model classes.

Both are meant to be built on the meta device: the trainer allocates each parameter in its final form. Their forward
pass ends before the head, which the owner runs on as many tokens at a time as it likes.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from megatron.core import tensor_parallel
from megatron.core.models.bert import bert_model
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.models.gpt import gpt_model
from megatron.core.transformer.spec_utils import ModuleSpec, build_module
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from torch import Tensor, nn

from fp8.comm import Link
from fp8.mcore.layers.linear import ColumnParallelLinear
from fp8.mcore.layers.norm import Norm
from fp8.mcore.layers.rotary import Angles, Rotary
from fp8.mcore.layers.vocabulary import Embedding, LaterEmbedding, sum_over_ranks
from fp8.recipes import Recipe
from fp8.target import Target


class Inputs(NamedTuple):
    """A micro-batch. Under context parallelism the [b, s] fields are this rank's run of each sample."""

    tokens: Tensor  # [b, s]
    position_ids: Tensor | None = None  # [b, s]; BERT counts from 0 without them
    edges: Tensor | None = None  # of the documents in the whole samples; see `Attention`
    padding_mask: Tensor | None = None  # [b, s], and 0 on padding
    types: Tensor | None = None  # [b, s], BERT's


class Vocabulary(NamedTuple):
    """How a model's two ends are built."""

    link: Link  # whose members each hold a part of the rows
    size: int  # without the padding
    head_recipe: Recipe | None = None  # puts the head in FP8
    target: Target | None = None
    logit_dtype: torch.dtype | None = None  # if not that of the activations
    # Of the `Embedding`.
    dropout: float = 0.0
    scale: float = 1.0
    first_position: int = 0
    token_types: int = 0


class LanguageModel(LanguageModule):
    """Replaces a Megatron language model's embedding and head. `vocab_size` is the padded size."""

    def forward(self, inputs: Inputs) -> Tensor:
        """[s, b, h] hidden states, of this rank's part of s under sequence parallelism."""
        raise NotImplementedError

    def logits(self, hidden_states: Tensor) -> Tensor:
        """[s, b, padded vocabulary / TP], of all TP ranks' tokens."""
        return self.output_layer(hidden_states, self.head_weight)[0]

    def order_logits(self, hidden_states: Tensor) -> Tensor | None:
        """[b, 2], if the model has a sentence-order head."""
        return None

    def predict_ahead(self, hidden_states: Tensor, inputs: Inputs, next_tokens: Tensor) -> list[Tensor]:
        """The hidden states of each layer of multi-token prediction, from those that `forward` gave.

        `next_tokens` is [layers, b, s]: for each of those layers, the token that lies one further ahead.
        """
        raise NotImplementedError

    @property
    def head_weight(self) -> Tensor:
        if self.share_embeddings_and_output_weights:
            return self.shared_embedding_or_output_weight()
        return self.output_layer.weight

    def setup_embeddings_and_output_layer(self) -> None:
        """Tied copies start equal because they have one name, so there is nothing to send."""

    def _attach_ends(self, vocabulary: Vocabulary, head_bias: bool) -> None:
        self.vocabulary = vocabulary
        if self.pre_process:
            has_table = self.position_embedding_type == "learned_absolute"
            self.embedding = Embedding(
                self.config,
                vocabulary.link,
                padded_vocab=self.vocab_size,
                positions=self.max_sequence_length if has_table else 0,
                types=vocabulary.token_types,
                dropout=vocabulary.dropout,
                scale=vocabulary.scale,
                first_position=vocabulary.first_position,
            )
        if self.post_process:
            self.output_layer = ColumnParallelLinear(
                self.config.hidden_size,
                self.vocab_size,
                config=self.config,
                init_method=self.config.init_method,
                recipe=vocabulary.head_recipe,
                dither=True,
                output_dtype=vocabulary.logit_dtype,
                target=vocabulary.target,
                gather=vocabulary.link,
                reduce=vocabulary.link,
                bias=head_bias,
                skip_weight_param_allocation=self.pre_process and self.share_embeddings_and_output_weights,
            )


class GPTModel(LanguageModel, gpt_model.GPTModel):
    """`context` links the ranks that hold parts of one sample. The other arguments are Megatron's."""

    def __init__(
        self, vocabulary: Vocabulary, rotary: Rotary | None, context: Link | None = None, **arguments: Any
    ) -> None:
        gpt_model.GPTModel.__init__(self, **arguments)
        if rotary is not None:
            self.rotary_pos_emb = Angles(rotary, context)
        self._attach_ends(vocabulary, head_bias=False)
        specs = self.transformer_layer_spec.metainfo.get("prediction_layers")
        if self.post_process and specs:
            self.prediction = self._prediction_modules(specs)

    def forward(self, inputs: Inputs) -> Tensor:
        return gpt_model.GPTModel.forward(
            self, inputs.tokens, inputs.position_ids, inputs.edges, padding_mask=self._padding(inputs)
        )

    def predict_ahead(self, hidden_states: Tensor, inputs: Inputs, next_tokens: Tensor) -> list[Tensor]:
        depths, _, length = next_tokens.shape
        embedded = self.prediction.embedding(next_tokens.flatten(0, 1)).chunk(depths, 1)
        arguments = {
            "attention_mask": inputs.edges,
            "rotary_pos_emb": self.rotary_pos_emb(length) if self.position_embedding_type == "rope" else None,
            "padding_mask": self._padding(inputs),
        }
        results = []
        own_dropout = tensor_parallel.get_cuda_rng_tracker().fork
        with own_dropout() if self.config.sequence_parallel else contextlib.nullcontext():
            for layer, words in zip(self.prediction.layers, embedded, strict=True):
                hidden_states, _ = layer(hidden_states, embedded=words, **arguments)
                results.append(hidden_states)
        return results

    def _padding(self, inputs: Inputs) -> Tensor | None:
        """True on padding, for the routers."""
        if self.config.num_moe_experts and inputs.padding_mask is not None:
            return inputs.padding_mask == 0
        return None

    def _postprocess(self, hidden_states: Tensor, **unused: object) -> Tensor:
        """Where Megatron's forward pass would run the head."""
        return hidden_states

    def _prediction_modules(self, specs: Sequence[ModuleSpec]) -> "_PredictionModules":
        config = self.config
        has_words = self.pre_process or self.share_embeddings_and_output_weights
        embedding = LaterEmbedding(
            config,
            self.vocabulary.link,
            padded_vocab=self.vocab_size,
            scale=self.vocabulary.scale,
            shared=self.shared_embedding_or_output_weight if has_words else None,
        )
        # A layer counts from 1 within its chunk, and adds the chunk's offset itself.
        first = config.num_layers + 1 - get_transformer_layer_offset(config, self.vp_stage)
        layers = [
            build_module(spec, config=config, layer_number=first + depth, vp_stage=self.vp_stage)
            for depth, spec in enumerate(specs)
        ]
        return _PredictionModules(embedding, layers)


class _PredictionModules(nn.Module):
    def __init__(self, embedding: LaterEmbedding, layers: Sequence[nn.Module]) -> None:
        super().__init__()
        self.embedding = embedding
        self.layers = nn.ModuleList(layers)


class BertModel(LanguageModel, bert_model.BertModel):
    def __init__(
        self, vocabulary: Vocabulary, rotary: Rotary | None, post_process: bool, **arguments: Any
    ) -> None:
        has_order_head = arguments["add_binary_head"]
        # The base class's last stage has a hard-coded norm that refuses sequence parallelism.
        bert_model.BertModel.__init__(
            self, num_tokentypes=vocabulary.token_types, post_process=False, **arguments
        )
        if rotary is not None:
            self.rotary_pos_emb = Angles(rotary, context=None)
        self.post_process = self.encoder.post_process = post_process
        config = self.config
        if post_process:
            self.encoder.final_layernorm = Norm(config, config.hidden_size, config.layernorm_epsilon)
            self.lm_head = _LMHead(config)
        if post_process and has_order_head:
            self.pooler = _Pooler(config, vocabulary.link)
            self.binary_head = nn.Linear(config.hidden_size, 2, dtype=config.params_dtype)
        self._attach_ends(vocabulary, head_bias=True)

    def forward(self, inputs: Inputs) -> Tensor:
        embedded = None  # a later stage's encoder has its input from the schedule
        if self.pre_process:
            positions = inputs.position_ids
            if positions is None:
                positions = self.bert_position_ids(inputs.tokens)
            embedded = self.embedding(inputs.tokens, positions, inputs.types)
        angles = None
        if self.position_embedding_type == "rope":
            angles = self.rotary_pos_emb(inputs.tokens.shape[1])
        mask = inputs.edges  # which part the padding from the rest, so that it attends only to itself
        if mask is None and inputs.padding_mask is not None:
            mask = self.bert_extended_attention_mask(inputs.padding_mask)
        return self.encoder(hidden_states=embedded, attention_mask=mask, rotary_pos_emb=angles)

    def logits(self, hidden_states: Tensor) -> Tensor:
        return super().logits(self.lm_head(hidden_states))

    def order_logits(self, hidden_states: Tensor) -> Tensor | None:
        return self.binary_head(self.pooler(hidden_states)) if self.add_binary_head else None

    def _sanity_check_attention_and_get_attn_mask_dimension(self) -> str:
        return "b11s"


class _LMHead(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.hidden_size, dtype=config.params_dtype)
        for param in self.dense.parameters():
            param.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
        self.layer_norm = Norm(config, config.hidden_size, config.layernorm_epsilon)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.layer_norm(nn.functional.gelu(self.dense(hidden_states)))


class _Pooler(nn.Module):
    """Reads each sample's first token."""

    def __init__(self, config: TransformerConfig, link: Link) -> None:
        super().__init__()
        self.link = link if config.sequence_parallel else None
        self.dense = nn.Linear(config.hidden_size, config.hidden_size, dtype=config.params_dtype)

    def forward(self, hidden_states: Tensor) -> Tensor:
        token = hidden_states[0]
        if self.link is not None:  # the first rank has the token, and only that one gets its gradient
            token = sum_over_ranks(token * (self.link.rank == 0), self.link)
        return torch.tanh(self.dense(token))
