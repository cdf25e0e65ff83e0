"""`megatron-fp8 inspect`: what a checkpoint holds, and whether every byte of it is as it was written."""

import json
import math
from collections import Counter
from typing import TYPE_CHECKING

from megatron.trainer.config.flags import Parser, as_flags
from megatron.trainer.model.update_rules import MOMENTS
from megatron.trainer.storage import schema
from megatron.trainer.storage.folder import Folder
from megatron.trainer.storage.manifest import Description, precision_name
from megatron.trainer.support.errors import UserError
from megatron.trainer.support.messages import WarningText, notify

if TYPE_CHECKING:
    from megatron.trainer.checkpoint.reader import Checkpoint

_KINDS = {
    **{prefix: moment.label for prefix, moment in MOMENTS.items()},
    schema.AMAX_HISTORY: "amax_histories",
}


def main(argv: list[str]) -> None:
    parser = Parser(prog="megatron-fp8 inspect", description=(__doc__ or "").partition(": ")[2])
    parser.add_argument("folder", help="a --save folder, or one checkpoint")
    parser.add_argument("--ckpt-step", type=int, metavar="N", help="iteration to read instead of the newest")
    parser.add_argument("--tensors", action="store_true", help="list every tensor too")
    parser.add_argument("--no-verify", action="store_true", help="skip the checksums, which read every byte")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args = parser.parse_args(argv)
    folder = Folder(args.folder, "the folder")
    directory = folder.latest(args.ckpt_step, notify)
    from megatron.trainer.checkpoint.base import Lineage  # imports torch
    from megatron.trainer.checkpoint.reader import Checkpoint

    checkpoint = Checkpoint(directory)
    if not args.no_verify:
        checkpoint.verify()
    try:
        Lineage(checkpoint, flag="")
    except UserError as error:
        notify(WarningText(str(error)))
    report = {
        "checkpoint": str(directory),
        "iterations_in_folder": folder.iterations(),
        **summarize(checkpoint),
    }
    report["integrity"] = "not checked" if args.no_verify else "ok"
    if args.tensors:
        report["tensors"] = {
            name: f"{list(tensor.shape)} {_dtype_name(tensor.dtype)}"
            for name, tensor in sorted(checkpoint.tensors.items())
        }
    print(json.dumps(report, indent=2) if args.json else _as_text(report))


def summarize(checkpoint: "Checkpoint") -> dict[str, object]:
    report: dict[str, object] = {
        "format": checkpoint.format,
        "saved_by": "megatron-fp8" if checkpoint.is_ours else "Megatron (only its weights are read)",
    }
    shapes = {name: tensor.shape for name, tensor in checkpoint.tensors.items() if schema.is_weight(name)}
    if checkpoint.description:
        description = checkpoint.described()
        report |= _described(description)
        entries = checkpoint.own_parameters(description.model, description.vocab_size)
        shapes = {entry.name: entry.shape for entry in entries}
    sizes: Counter[str] = Counter()
    for name, tensor in checkpoint.tensors.items():
        kind = next((kind for prefix, kind in _KINDS.items() if name.startswith(prefix)), "weights")
        sizes[f"{kind} ({_dtype_name(tensor.dtype)})"] += tensor.nbytes
    parameters = sum(map(math.prod, shapes.values()))
    on_disk = sum(path.stat().st_size for path in checkpoint.directory.rglob("*") if path.is_file())
    return report | {
        "parameters": parameters,
        "tensor_bytes": dict(sorted(sizes.items())),
        "bytes_on_disk": on_disk,
        "bytes_per_parameter": round(on_disk / parameters, 3),
    }


def _described(description: Description) -> dict[str, object]:
    model = description.model
    experts = f", {model.num_experts} experts" if model.num_experts else ""
    return {
        "iteration": "release" if description.iteration is None else description.iteration,
        "consumed_samples": (description.progress or {}).get("consumed_samples"),
        "layout": str(description.layout),
        "precision": precision_name(description.precision) if description.precision else None,
        "model": f"{model.family.upper()}, {model.num_layers} layers, hidden {model.hidden_size}, "
        f"{model.num_attention_heads} heads in {model.num_query_groups} groups, sequence {model.seq_length}{experts}",
        "vocab_size": description.vocab_size,
        "tokenizer": description.tokenizer.get("tokenizer_type"),
        **(
            {"base": description.base["path"], "trains": " ".join(as_flags(description.tuning))}
            if description.base
            else {}
        ),
    }


def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _as_text(report: dict[str, object]) -> str:
    lines = []
    for key, value in report.items():
        label = key.replace("_", " ")
        if isinstance(value, dict):
            width = max(map(len, value), default=0)
            lines += [label, *(f"  {name:<{width}}  {_shown(item)}" for name, item in value.items())]
        elif value not in (None, []):
            lines.append(f"{label:<22}{value if key == 'iteration' else _shown(value)}")
    return "\n".join(lines)


def _shown(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return f"{value:,}" if isinstance(value, int) else str(value)
