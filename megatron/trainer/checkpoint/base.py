"""A checkpoint of a run with frozen weights holds only what is trained. Its base checkpoint has the rest."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import torch

from megatron.trainer.checkpoint.reader import Checkpoint
from megatron.trainer.checkpoint.stored import Readable
from megatron.trainer.model.blocks.parameter import LORA_A, LORA_B
from megatron.trainer.model.parameters import Shape, as_stored, parameters
from megatron.trainer.storage import schema
from megatron.trainer.storage.files import JsonObject
from megatron.trainer.storage.folder import is_checkpoint
from megatron.trainer.storage.schema import Box
from megatron.trainer.support.errors import UserError
from megatron.trainer.tuning.scales import adapter_scales
from megatron.trainer.tuning.table import Tuning


class Lineage:
    """A checkpoint with its base, and with that one's. `moved_to` is where the user says that the first base is."""

    def __init__(self, checkpoint: Checkpoint, moved_to: str | None = None, *, flag: str) -> None:
        """`flag` is the one that gives `moved_to`."""
        self.checkpoint = checkpoint
        self.base: Lineage | None = None
        if checkpoint.description and checkpoint.description.base:
            base = _find_base(checkpoint.directory, checkpoint.description.base, moved_to, flag)
            self.base = Lineage(base, flag="")

    def verify(self, share: int = 0, shares: int = 1) -> None:
        self.checkpoint.verify(share, shares)
        if self.base is not None:
            self.base.verify(share, shares)

    def weights(self) -> dict[str, Readable]:
        """As its run has them: the model's, and any adapters beside them."""
        own = {name: tensor for name, tensor in self.checkpoint.tensors.items() if schema.is_weight(name)}
        return {**(self.base.merged_weights() if self.base else {}), **own}

    def merged_weights(self) -> dict[str, Readable]:
        """Of a model without adapters that computes the same."""
        weights = self.weights()
        saved = self.checkpoint.description
        if saved is None or not saved.tuning.lora_rank:
            return weights
        tuning = Tuning(saved.model, saved.tuning)
        for linear in filter(tuning.adapted_parts, parameters(saved.model, saved.vocab_size)):
            scales = adapter_scales(tuning, linear)
            for entry in as_stored([linear]):
                a, b = (weights.pop(entry.module + suffix) for suffix in (LORA_A, LORA_B))
                weights[entry.name] = _Merged(weights[entry.name], a, b, scales)
        return weights


def with_base_dir(checkpoint: Checkpoint, base_dir: str | None) -> Lineage:
    """For a command that has `--base-dir`."""
    lineage = Lineage(checkpoint, base_dir, flag="--base-dir")
    if base_dir and lineage.base is None:
        raise UserError(f"{checkpoint.directory} is a whole model, which has no base; drop --base-dir")
    return lineage


def reference_to(base: Checkpoint, folder: str) -> JsonObject:
    """For the `Description.base` of the checkpoints in `folder`. The relative path holds if both are moved together."""
    path = base.directory.resolve()
    relative = os.path.relpath(path, Path(folder).resolve())
    saved = base.description
    return {
        "path": str(path),
        "relative_path": relative,
        "fingerprint": base.fingerprint(),
        "is_import": bool(saved and saved.huggingface and saved.iteration is None),
    }


def protect(base: Checkpoint, folder: str) -> None:
    """From the run that saved it, which deletes no checkpoint that has a file of someone else's in it."""
    if base.is_ours and base.described().iteration is not None:
        dependent = os.fsencode(Path(folder).resolve())
        note = base.directory / f"needed_by_{hashlib.sha256(dependent).hexdigest()[:8]}.txt"
        if not note.exists():
            note.write_bytes(b"This is the base of the checkpoints in %s\n" % dependent)


def _find_base(directory: Path, reference: JsonObject, moved_to: str | None, flag: str) -> Checkpoint:
    recorded = Path(reference["path"])
    places = [recorded, (directory.resolve().parent / reference["relative_path"]).resolve()]
    if moved_to is not None:
        places = [Path(moved_to), Path(moved_to, recorded.name), *places]
    present = [place for place in places if is_checkpoint(place)]
    for place in present:
        base = Checkpoint(place)
        if base.fingerprint() == reference["fingerprint"]:
            return base
    advice = f"give the folder that holds it as {flag}" if flag else "put it back there"
    if present:
        raise UserError(
            f"the base of {directory} has changed: {present[0]} has other weights than it was trained on, or the same "
            f"ones saved anew. If the first {recorded} is somewhere else, {advice}"
        )
    where = f"{flag} {moved_to} does not hold it" if moved_to else "that is not there"
    raise UserError(f"{directory} needs its base, {recorded}, for the frozen weights, and {where}; {advice}")


@dataclass(frozen=True)
class _Merged:
    weight: Readable
    a: Readable
    b: Readable
    scales: torch.Tensor
    dtype: torch.dtype = torch.float32

    @property
    def shape(self) -> Shape:
        return self.weight.shape

    def read(self, box: Box) -> torch.Tensor:
        (top, left), (height, width) = box.offset, box.size
        a = self.a.read(Box((0, left), (self.a.shape[0], width)))
        b = self.b.read(Box((top, 0), (height, self.b.shape[1])))
        spread = (b[:, None, :] * self.scales[top : top + height, :, None]).flatten(1)
        return self.weight.read(box).float().addmm_(spread, a)
