"""`manifest.json`: what a checkpoint holds, and the checksums of all its files and of itself."""

import dataclasses
import json
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from megatron.trainer.config.flags import FlagDict, FlagValues, checked
from megatron.trainer.config.model import ModelConfig
from megatron.trainer.config.tuning import TuningConfig
from megatron.trainer.storage.files import Damaged, FileRecord, JsonObject, path_inside, reading, write_file
from megatron.trainer.storage.schema import Layout
from megatron.trainer.storage.upgrades import upgraded
from megatron.trainer.support.errors import UserError

Record = TypeVar("Record")

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
# The first line holds the checksum of the rest. It stays so in every format version.
_FIRST_LINE = re.compile(rb'\{"crc32": "([0-9a-f]{8})",\n')


@dataclass
class Description:
    """Everything in a checkpoint that is not a tensor or a tokenizer's file."""

    model: ModelConfig
    vocab_size: int  # before padding
    format: str = "torch_dist"
    layout: Layout = field(default_factory=Layout)
    iteration: int | None = None  # `None` for weights from outside a run, Megatron's "release"
    tokenizer: FlagDict = field(default_factory=dict)  # flags; paths are relative to the checkpoint
    precision: FlagDict = field(default_factory=dict)  # flags
    progress: JsonObject | None = None  # `None` when no run can be resumed from it
    arguments: FlagDict = field(default_factory=dict)  # every flag of the run, for the record
    # Of a model that was imported: its `config`, any `generation_config`, and the `dtype` of its weights.
    huggingface: JsonObject = field(default_factory=dict)
    # The ids `before` and `after` the text of each document that it last trained on; empty if that is not known.
    frame: JsonObject = field(default_factory=dict)
    trained_on_chats: bool = False  # ever; its tokenizer then has the template of the latest
    settings: FlagDict = field(default_factory=dict)  # what a resume inherits; see `config.settings`
    data_folder: str | None = None  # where the relative data paths among them start
    overruled: FlagDict = field(default_factory=dict)  # a script's flags that the run does not follow
    tuning: TuningConfig = field(default_factory=TuningConfig)
    # If it holds only what is trained: the checkpoint that has the rest. See `checkpoint.base`.
    base: JsonObject = field(default_factory=dict)
    # By a linear's module, with spaces between them. The run keeps them for as long as their count stays.
    outlier_channels: JsonObject = field(default_factory=dict)

    @property
    def imported_as(self) -> str | None:
        return self.huggingface.get("config", {}).get("model_type")

    @property
    def vocab_rows(self) -> int:
        return self.model.padded_vocab_size(self.vocab_size, self.layout.tensor)


def write_manifest(directory: Path, description: Description, files: Mapping[str, FileRecord]) -> None:
    content = {
        "format_version": FORMAT_VERSION,
        **dataclasses.asdict(description),
        "files": {name: dataclasses.asdict(files[name]) for name in sorted(files)},
    }
    write_file(directory / MANIFEST, sealed(content))


def sealed(content: Mapping[str, object]) -> bytes:
    """`content` as JSON, under a first line with its checksum."""
    rest = json.dumps(content, indent=1).removeprefix("{\n").encode() + b"\n"
    return b'{"crc32": "%08x",\n' % zlib.crc32(rest) + rest


def read_manifest(directory: Path) -> tuple[Description, dict[str, FileRecord]]:
    path = path_inside(directory, MANIFEST)
    with reading(path):
        data = path.read_bytes()
        first_line = _FIRST_LINE.match(data)
        if not first_line or int(first_line[1], 16) != zlib.crc32(data[first_line.end() :]):
            raise Damaged(f"{path} fails its checksum")
        content = json.loads(data)
        if content["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{directory} has format version {content['format_version']}, and this megatron-fp8 reads "
                f"up to version {FORMAT_VERSION}; upgrade it"
            )
        parts = {
            "model": typed(ModelConfig, content["model"]),
            "layout": typed(Layout, content["layout"]),
            "tuning": typed(TuningConfig, content.get("tuning", {})),
        }
        files = {name: typed(FileRecord, record) for name, record in content["files"].items()}
        return typed(Description, upgraded(content) | parts), files


def typed(record_type: type[Record], values: FlagValues) -> Record:
    """Builds a dataclass from stored values, which no flag parser has checked."""
    return record_type(**checked(record_type, values))


def precision_name(flags: FlagValues) -> str:
    """For example "BF16, level O2, FP8 GEMMs (hybrid, delayed)"."""
    parts = ["BF16" if flags.get("bf16") else "FP32"]
    if level := flags.get("fp8_opt_level"):
        parts.append(f"level {level}")
    if flags.get("fp8_format") not in (None, "none"):
        parts.append(f"FP8 GEMMs ({flags['fp8_format']}, {flags.get('fp8_recipe')})")
    return ", ".join(parts)
