"""What a run minimizes. An objective sees whole samples and the whole vocabulary, under every layout.

In the shapes, b is --micro-batch-size and s is --seq-length.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from megatron.trainer.interface.run_info import RunInfo

if TYPE_CHECKING:
    from torch import Tensor

Batch = dict[str, "Tensor"]


@dataclass(frozen=True)
class Output:
    """What the model made of a micro-batch. The tensors are FP32, and the loss's gradient flows back through them."""

    cross_entropy: Tensor  # [b, s], of `batch["labels"]`
    token_values: Mapping[str, Tensor]  # [b, s] each, as the objective's `token_values` gave them
    hidden_states: Tensor | None  # [b, s, hidden] after the last norm, if the objective `needs_hidden_states`
    order_logits: Tensor | None  # [b, 2], of BERT's sentence-order head
    step: int  # counted from 1. An evaluation has that of the last step taken
    is_training: bool

    @property
    def log_probs(self) -> Tensor:
        """[b, s], of `batch["labels"]`."""
        return -self.cross_entropy


@dataclass(frozen=True)
class Loss:
    """Each tensor has a value for every token, [b, s], or for every sample, [b]. The trainer takes their means.

    Tokens are weighed by `batch["loss_mask"]`, and samples equally.
    """

    values: Tensor  # the metrics call its mean lm_loss
    extra_terms: Mapping[str, Tensor] = field(default_factory=dict)  # added to the loss, and reported
    metrics: Mapping[str, Tensor] = field(default_factory=dict)  # only reported


class Objective:
    """Subclass it, and write `loss`. Its methods run on the last pipeline stage, and must not talk to other ranks.

    The ranks that share a sample each call them with the same values, and must get the same results.
    """

    model = "gpt"  # or "bert"
    metric_names: tuple[str, ...] = ()  # of all that a `Loss` may have among its extra terms and metrics
    token_value_names: tuple[str, ...] = ()  # of what `token_values` returns
    needs_hidden_states = False
    has_perplexity = False  # whether the loss is a cross-entropy, whose exponential is worth printing
    # Whether a model with --mtp-num-layers also learns to predict the labels further ahead.
    adds_mtp_loss = False

    def setup(self, info: RunInfo) -> None:
        """Called once before the first batch, for example to load a teacher."""

    def prepare(self, batch: Batch) -> Batch:
        """Returns more fields for the batch. It runs without gradients."""
        return {}

    def token_values(self, batch: Batch, logits: Tensor) -> Mapping[str, Tensor]:
        """From the FP32 [b, t, vocabulary] logits of some t places in each sample to a [b, t] tensor for each name.

        The batch's [b, s, ...] fields are cut to the same places, which need not be neighbours. The backward pass may
        call it again.
        """
        return {}

    def loss(self, batch: Batch, output: Output) -> Tensor | Loss:
        """A tensor stands for a `Loss` with only those values."""
        raise NotImplementedError("an objective needs a method loss(self, batch, output)")


def documents(batch: Batch) -> Iterator[tuple[int, slice]]:
    """Indices into the batch's [b, s] fields, one for each run of tokens that attention stays within."""
    samples, length = batch["tokens"].shape
    edges = batch["edges"].tolist() if "edges" in batch else range(0, samples * length + 1, length)
    for start, end in itertools.pairwise(edges):
        sample, first = divmod(start, length)
        yield sample, slice(first, first + end - start)
