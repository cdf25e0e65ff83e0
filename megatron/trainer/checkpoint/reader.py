"""One checkpoint on disk, ours or Megatron-LM's, in either format."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import torch

from megatron.trainer.checkpoint import distributed_format, megatron_args, per_rank_format
from megatron.trainer.checkpoint.pickles import as_dict
from megatron.trainer.checkpoint.stored import Contents, Place, StoredTensor
from megatron.trainer.config.flags import FlagDict, FlagValues
from megatron.trainer.config.model import ModelConfig
from megatron.trainer.config.tuning import TuningConfig
from megatron.trainer.model.parameters import (
    OUTPUT_WEIGHT,
    WORD_EMBEDDINGS,
    Parameter,
    Role,
    Shape,
    as_stored,
    parameters,
)
from megatron.trainer.model.update_rules import MOMENTS, RULES, Form, UpdateRule
from megatron.trainer.storage import schema, tokenizer_copy
from megatron.trainer.storage.files import (
    Damaged,
    FileRecord,
    Segment,
    exists,
    path_inside,
    reading,
    segments_of,
)
from megatron.trainer.storage.folder import iteration_of
from megatron.trainer.storage.manifest import MANIFEST, Description, read_manifest
from megatron.trainer.support.errors import UserError
from megatron.trainer.tuning.table import Tuning

_DATA = (".distcp", "model_optim_rng.pt")  # how the names of files with tensors end


class Checkpoint:
    """Opening one checks its manifest, its index and the sizes of its files; `verify` checks the data.

    `description` is None for a checkpoint of Megatron Core's that has no `args`, unless `flags` describe it.
    """

    def __init__(self, directory: Path, flags: FlagValues | None = None) -> None:
        self.directory = directory
        self.description: Description | None = None
        self.is_ours = exists(directory / MANIFEST)
        with reading(directory):
            if not directory.is_dir():
                raise Damaged(f"{directory} is missing")
        self.files: dict[str, list[Segment]] = {}
        self._records: dict[str, FileRecord] = {}
        if self.is_ours:
            if flags:
                raise UserError(f"{directory} describes its own model; drop the model's flags")
            self.description, records = read_manifest(directory)
            self.format = self.description.format
            self._records = records
            self.files = {name: segments_of(path_inside(directory, name), records[name]) for name in records}
            for name in (distributed_format.INDEX, distributed_format.COMMON):
                for segment in self.files.get(name, ()):
                    segment.verify()
        else:
            signs = (distributed_format.INDEX, distributed_format.BACKENDS)
            self.format = "torch_dist" if any(exists(directory / name) for name in signs) else "torch"
        module = distributed_format if self.format == "torch_dist" else per_rank_format
        contents = module.read_contents(directory)
        self.tensors: dict[str, StoredTensor] = contents.tensors
        self._places = contents.places
        self._checks: list[Segment | Place] = [part for parts in self.files.values() for part in parts]
        if not self.is_ours:
            if megatron_args.MARKER in contents.common:
                raise Damaged(f"{directory / MANIFEST} is missing")
            self._checks = list(contents.places)
            self._describe_stock(contents, flags or {})

    def verify(self, share: int = 0, shares: int = 1) -> None:
        """Compares every `shares`-th part of the files with its checksum."""
        for check in self._checks[share::shares]:
            check.verify()

    def described(self) -> Description:
        """The description, once the tensors have been found to be those of its model."""
        if self.description is None:
            raise UserError(
                f"{self.directory} does not say which model it holds; give reshape or export the model's "
                "flags (--num-layers, --hidden-size, --num-attention-heads, --seq-length and the rest)"
            )
        self.check_tensors(self.description.model, self.description.vocab_size)
        return self.description

    @property
    def has_moments(self) -> bool:
        return any(name.startswith(tuple(MOMENTS)) for name in self.tensors)

    def form_of(self, weight: str) -> tuple[UpdateRule, Form]:
        """Of a weight's moments."""
        for rule in RULES:
            for form in (rule.compact, rule.wide):
                if form[0].prefix + weight in self.tensors:
                    return rule, form
        raise UserError(f"{self.directory} lacks the optimizer's state for {weight}")

    def own_parameters(self, model: ModelConfig, vocab_size: int) -> Iterator[Parameter]:
        """Those that it must hold. A frozen one is in its base."""
        tuning = Tuning(model, self.description.tuning if self.description else TuningConfig())
        return as_stored(
            entry for entry in tuning.rewritten(parameters(model, vocab_size)) if not entry.is_frozen
        )

    def fingerprint(self) -> str:
        """Of its tensors as they are stored, from their checksums."""
        if self.is_ours:
            holding = sorted(
                name for name in self.files if name not in self.tokenizer_files and name.endswith(_DATA)
            )
            segments = [segment for name in holding for segment in self.files[name]]
        else:
            segments = [record for place in self._places for record in place.open().records.values()]
        inherited = self.description.base.get("fingerprint") if self.description else None
        checksums = [(segment.length, segment.crc32) for segment in segments]
        return hashlib.sha256(repr((inherited, checksums)).encode()).hexdigest()

    def check_tensors(self, model: ModelConfig, vocab_size: int) -> None:
        """Refuses, by name, a tensor that is missing, incomplete, misshapen or not the model's."""
        expected = set()
        has_moments = self.has_moments
        for entry in self.own_parameters(model, vocab_size):
            expected.add(entry.name)
            self._check_tensor(entry.name, entry.shape)
            if has_moments and entry.role != Role.BUFFER:
                for moment in self.form_of(entry.name)[1]:
                    self._check_tensor(moment.prefix + entry.name, moment.shape(entry.shape))
        extra = {name for name in self.tensors if schema.is_weight(name)} - expected
        if self.format == "torch" and OUTPUT_WEIGHT in extra and self._head_is_tied():
            extra.remove(OUTPUT_WEIGHT)
        if extra:
            raise UserError(
                f"{self.directory} holds the tensor {min(extra)}, which the model's flags leave no place for"
            )

    def tokenizer_flags(self) -> FlagDict:
        """The flags that load the tokenizer's copy in the checkpoint, whose files are checked here."""
        if self.description is None:
            return {}
        return tokenizer_copy.tokenizer_flags(self.directory, self.description, self._records)

    @property
    def tokenizer_files(self) -> list[str]:
        return tokenizer_copy.tokenizer_files(self._records)

    def read_tokenizer_files(self) -> dict[str, bytes]:
        contents = {}
        for name in self.tokenizer_files:
            for segment in self.files[name]:
                segment.verify()
            with reading(self.directory / name):
                contents[name] = (self.directory / name).read_bytes()
        return contents

    def _check_tensor(self, name: str, shape: Shape) -> None:
        tensor = self.tensors.get(name)
        if tensor is None:
            raise UserError(f"{self.directory} lacks the tensor {name}")
        is_padded = schema.has_vocab_rows(name) and tensor.shape[1:] == shape[1:] and tensor.shape > shape
        if tensor.shape != shape and not is_padded:
            raise UserError(
                f"{self.directory} has {name} of shape {list(tensor.shape)}, but the model's flags and "
                f"tokenizer need {list(shape)}"
            )
        if not tensor.is_whole():
            raise UserError(f"{self.directory} lacks part of the tensor {name}")

    def _head_is_tied(self) -> bool:
        """Per-rank files have a tied head's copy under the name that an untied head would have."""
        if self.description:
            return not self.description.model.untie_embeddings_and_output_weights
        head = self.tensors[OUTPUT_WEIGHT]
        words = self.tensors[WORD_EMBEDDINGS]
        return all(
            torch.equal(head.read(band), words.read(band)) for band in schema.Box.whole(head.shape).bands()
        )

    def _describe_stock(self, contents: Contents, flags: FlagValues) -> None:
        if WORD_EMBEDDINGS not in self.tensors:
            raise UserError(f"{self.directory} lacks the tensor {WORD_EMBEDDINGS}; is it a GPT or a BERT?")
        family = "bert" if any(name.startswith("encoder.") for name in self.tensors) else "gpt"
        with reading(self.directory):
            args = {**as_dict(contents.common.get("args") or {}), **flags}
            if "openai_gelu" in flags:
                args.pop("bias_gelu_fusion", None)
            if args:
                self.description = Description(
                    model=megatron_args.model_from_args(args, family, self.directory),
                    # Megatron-LM records only the padded size.
                    vocab_size=self.tensors[WORD_EMBEDDINGS].shape[0],
                    format=self.format,
                    layout=megatron_args.layout_from_args(args),
                    iteration=iteration_of(self.directory),
                )
