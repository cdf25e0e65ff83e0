"""A Hugging Face model's folder: fetching it, and reading and writing its config and safetensors files."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch

from megatron.trainer.families.family import Config
from megatron.trainer.storage.files import reading, sync_directory, write_file
from megatron.trainer.support.errors import UserError
from megatron.trainer.support.hub_names import require_hub_name
from megatron.trainer.support.terminal import progress_bars

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
GENERATION = "generation_config.json"
_LARGEST_JSON = 64 << 20  # the index of a model with very many experts has about 15 MB


def fetch(name: str, patterns: list[str]) -> Path:
    """The folder `name`, or else those files of the hub's model `name`."""
    if Path(name).is_dir():
        return Path(name)
    require_hub_name("--hf-model", name, "a folder with a config.json")
    from huggingface_hub import snapshot_download

    try:
        with progress_bars():
            return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*.safetensors"]))
    except Exception as error:  # the hub client and its HTTP library have many types
        reason = " ".join(str(error).split()) or type(error).__name__
        raise UserError(f"--hf-model {name} is not a folder, and the hub did not give it: {reason}") from None


def read_json(path: Path) -> Config:
    with reading(path), path.open("rb") as file:
        content = file.read(_LARGEST_JSON + 1)
        if len(content) > _LARGEST_JSON:
            raise UserError(f"{path} has over {_LARGEST_JSON >> 20} MB, which no model's has; fetch it again")
        return dict(json.loads(content))


def as_json(value: Config) -> bytes:
    return json.dumps(value, indent=2, sort_keys=True).encode() + b"\n"


def write_tensors(path: Path, tensors: dict[str, torch.Tensor]) -> None:
    path.touch()
    mode = path.stat().st_mode  # as the umask has it; safetensors would keep the file to its owner
    try:
        safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(mode)
    with open(path, "rb") as file:
        os.fsync(file.fileno())


def publish(staging: Path, target: Path, contents: Mapping[str, bytes], last: str) -> None:
    """Adds these files to those in `staging`, and moves all to `target`.

    Without the `last` nothing loads, so an export that was cut short cannot pass for a whole one.
    """
    for name, data in contents.items():
        write_file(staging / name, data)
    for path in sorted(staging.iterdir(), key=lambda path: path.name == last):
        path.rename(target / path.name)
    sync_directory(target)


class FileTensor(NamedTuple):
    """A file is mapped only while one of its tensors is copied."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype_code: str

    def read(self, index: int | None = None) -> torch.Tensor:
        """All of it, or one index of its first dimension."""
        with _open(self.path) as file:
            return file.get_tensor(self.name) if index is None else file.get_slice(self.name)[index]


def tensors_in(directory: Path) -> dict[str, FileTensor]:
    """Of one or several safetensors files."""
    return {name: x for path in _weight_files(directory) for name, x in tensors_of(path).items()}


def tensors_of(path: Path) -> dict[str, FileTensor]:
    tensors = {}
    with _open(path) as file:
        for name in file.keys():  # noqa: SIM118
            part = file.get_slice(name)
            tensors[name] = FileTensor(path, name, tuple(part.get_shape()), part.get_dtype())
    return tensors


def _weight_files(directory: Path) -> list[Path]:
    if (directory / WEIGHTS).exists():
        return [directory / WEIGHTS]
    index = directory / WEIGHTS_INDEX
    if not index.exists():
        raise UserError(
            f"{directory} has no {WEIGHTS}. Pickled weights (pytorch_model.bin) are not read; "
            "transformers' save_pretrained writes them again as safetensors"
        )
    with reading(index):
        names = sorted(set(read_json(index)["weight_map"].values()))
        if outside := [name for name in names if Path(name).name != name]:
            raise UserError(f"{index} names {outside[0]!r}, which is not a file beside it")
    return [directory / name for name in names]


def _open(path: Path) -> safetensors.safe_open:
    try:
        with reading(path):
            return safetensors.safe_open(path, "pt")
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is not a whole safetensors file ({error}); fetch it again") from None
