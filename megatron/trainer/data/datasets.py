"""Builds a run's training, validation and test data from the data flags."""

import contextlib
import itertools
import resource
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from megatron.core.datasets import helpers

from megatron.trainer.config.data import DEFAULT_SPLIT, SPLITS, Blend, DataConfig
from megatron.trainer.config.flags import flag_name
from megatron.trainer.config.model import ModelConfig
from megatron.trainer.data.epochs import BertEpochs, Epochs, GptEpochs, Sample, Vocabulary, fingerprint
from megatron.trainer.data.index_cache import IndexCache
from megatron.trainer.data.mock import MockTokens
from megatron.trainer.data.token_file import TokenFile, Tokens
from megatron.trainer.data.tokenizers import Tokenizer
from megatron.trainer.support.errors import UserError

# The pattern of turns that a blend's datasets take repeats after this many samples. That meets the weights to
# about one part in a million, with a table whose size does not grow with the run.
BLEND_PERIOD = 2**20


class Samples:
    """One split: datasets that take turns by weight, each going through its own epochs."""

    def __init__(self, parts: Sequence[Epochs], weights: Sequence[float], size: int) -> None:
        self.parts = parts
        self._size = size
        shares = np.array(weights, np.float64) / np.sum(weights)
        # Rounded, so that 7:3 and 0.7:0.3 are one blend.
        shares = shares.round(12)
        self.identity = tuple(zip((part.identity for part in parts), shares.tolist(), strict=True))
        period = min(size, BLEND_PERIOD) if len(parts) > 1 else 1
        self._part = np.zeros(period, np.int16)
        self._turn = np.zeros(period, np.int64)
        helpers.build_blending_indices(self._part, self._turn, shares, len(parts), period, False)
        self._turns_per_period = np.bincount(self._part, minlength=len(parts))
        periods, rest = divmod(size, period)
        drawn = periods * self._turns_per_period + np.bincount(self._part[:rest], minlength=len(parts))
        self.drawn: list[int] = drawn.tolist()

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Sample:
        if not 0 <= index < self._size:
            raise IndexError(f"sample {index} of {self._size}")
        periods, position = divmod(index, len(self._part))
        part = self._part[position]
        return self.parts[part][int(periods * self._turns_per_period[part] + self._turn[position])]

    def describe(self) -> str:
        """One line on how much is read, and how often it is repeated."""
        most = max(drawn / part.epoch_size for part, drawn in zip(self.parts, self.drawn, strict=True))
        if len(self.parts) == 1:
            return f"{self._size:,} samples of {self.parts[0].tokens.name}, {most:,.2f} epochs"
        return f"{self._size:,} samples of {len(self.parts)} datasets, up to {most:,.2f} epochs of one"


@dataclass(frozen=True)
class Datasets:
    """A run's data. Sample i of a split does not depend on how many samples were asked for.

    `fingerprint` is equal between two runs when their training samples come in the same order; it is empty
    without training data. `notices` are for the user, from one rank.
    """

    train: Samples | None
    valid: Samples | None
    test: Samples | None
    fingerprint: str
    notices: tuple[str, ...]


def build_datasets(
    data: DataConfig, model: ModelConfig, tokenizer: Tokenizer, *, seed: int, samples: tuple[int, int, int]
) -> Datasets:
    """Checks the files and loads or builds their indices. Uses no collective and no global random state."""
    return _Builder(data, model, tokenizer, seed).build(samples)


def build_data_cache(
    data: DataConfig, model: ModelConfig, tokenizer: Tokenizer, *, seed: int, samples: tuple[int, int, int]
) -> str:
    """Stores the indices that `build_datasets` will look for, and returns a report for the user."""
    builder = _Builder(data, model, tokenizer, seed)
    datasets = builder.build(samples)
    if builder.cache_failures:
        raise UserError(builder.cache_failures[0])
    lines = [f"{name}: {split.describe()}" for name in SPLITS if (split := getattr(datasets, name))]
    return "\n".join([*datasets.notices, *lines])


class _Builder:
    def __init__(self, data: DataConfig, model: ModelConfig, tokenizer: Tokenizer, seed: int) -> None:
        _check(data, model, tokenizer)
        self.data = data
        self.model = model
        self.tokenizer = tokenizer
        self.seed = seed
        self.vocabulary = Vocabulary(tokenizer)
        self.files: dict[str, Tokens] = {}
        self.notices: list[str] = []
        splits_at_eod = data.reset_attention_mask or data.reset_position_ids or data.eod_mask_loss
        if splits_at_eod and (warning := tokenizer.eod_warning()):
            self.notices.append(f"warning: {warning}")
        self.cache_failures: list[str] = []

    def build(self, samples: tuple[int, int, int]) -> Datasets:
        if samples[0] and not self.data.mock_data and self.data.blends[0] is None:
            raise UserError("there is no training data; give --data-path, --train-data-path or --mock-data")
        blends = (
            (Blend("--mock-data", (MockTokens.name,), None),) * 3 if self.data.mock_data else self.data.blends
        )
        for blend in filter(None, blends):
            self._open(blend)
        train, valid, test = (
            self._split(index, blend, size) if blend and size else None
            for index, (blend, size) in enumerate(zip(blends, samples, strict=True))
        )
        notices = tuple(dict.fromkeys(self.notices + self.cache_failures))
        return Datasets(train, valid, test, fingerprint(train.identity) if train else "", notices)

    def _open(self, blend: Blend) -> None:
        bert = self.model.family == "bert"
        if len(blend.prefixes) > 16:
            _allow_many_open_files()
        for prefix in blend.prefixes:
            if prefix in self.files:
                continue
            if self.data.mock_data:
                self.files[prefix] = MockTokens(self.tokenizer, sentences=bert)
                continue
            self.files[prefix] = file = TokenFile(prefix, self.tokenizer.vocab_size, blend.flag)
            if warning := file.zeros_warning():
                self.notices.append(warning)
            if file.unused_bytes:
                self.notices.append(
                    f"{file.name}.bin has {file.unused_bytes:,} bytes more than its .idx lists; "
                    "check that the two were made together"
                )
            if not bert and len(file) >= len(file.document_indices) > 2:
                self.notices.append(
                    f"{file.name} is split into sentences, which GPT shuffles as if they were documents; "
                    "preprocess without --split-sentences to keep them together"
                )

    def _split(self, index: int, blend: Blend, size: int) -> Samples | None:
        if self.data.mock_data:
            shares: Sequence[float] = (1 / 3, 1 / 3, 1 / 3)
        else:
            shares = self.data.shares if self.data.data_path else [float(i == index) for i in range(3)]
        if index and not shares[index]:
            return None
        edges = [0.0, *itertools.accumulate(shares)]
        parts, weights = [], []
        for number, prefix in enumerate(blend.prefixes):
            part = self._epochs(self.files[prefix], edges[index], edges[index + 1])
            if part.epoch_size:
                parts.append(part)
                weights.append(blend.weights[number] if blend.weights else part.epoch_size)
                continue
            problem = f"{blend.flag} {prefix} gives no {SPLITS[index]} samples: {self._why_empty(part)}"
            if index == 0:
                raise UserError(problem)
            self.notices.append(problem)
        if not parts:
            return None
        split = Samples(parts, weights, size)
        for part, drawn in zip(parts, split.drawn, strict=True):
            part.prepare(drawn)
        return split

    def _epochs(self, tokens: Tokens, start: float, stop: float) -> Epochs:
        kind = BertEpochs if self.model.family == "bert" else GptEpochs
        span = range(round(start * kind.count(tokens)), round(stop * kind.count(tokens)))
        if self.data.mock_data:
            cache = IndexCache([], self.cache_failures)
        else:
            cache = IndexCache.for_data(tokens.name, self.data.data_cache_path, self.cache_failures)
        return kind(
            tokens,
            span,
            data=self.data,
            model=self.model,
            vocabulary=self.vocabulary,
            seed=self.seed,
            cache=cache,
        )

    def _why_empty(self, part: Epochs) -> str:
        if not part.span:
            return (
                f"--split {self.data.split or DEFAULT_SPLIT} leaves none of its {part.count(part.tokens):,} "
                "documents for that; raise that share, or preprocess into more documents"
            )
        if self.model.family == "bert":
            return (
                "BERT needs documents of two sentences or more, none longer than 512 tokens; "
                "preprocess with --split-sentences, or train with --bert-no-binary-head"
            )
        return "its documents hold fewer than two tokens; preprocess more text"


def _check(data: DataConfig, model: ModelConfig, tokenizer: Tokenizer) -> None:
    per_document = [
        flag_name(name)
        for name in ("reset_attention_mask", "reset_position_ids", "eod_mask_loss")
        if getattr(data, name)
    ]
    if per_document and model.family == "bert":
        raise UserError(f"a BERT sample comes from one document, so drop {' and '.join(per_document)}")
    if per_document:
        _ = tokenizer.eod
    shortest = 8 if model.family == "bert" else 2
    if model.seq_length < shortest:
        raise UserError(f"--seq-length {model.seq_length} is too short for a sample; give {shortest} or more")


def _allow_many_open_files() -> None:
    # Each dataset holds a dozen descriptors, and the usual soft limit is 1024.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
