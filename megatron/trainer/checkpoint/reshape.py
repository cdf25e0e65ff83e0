"""`megatron-fp8 reshape`: rewrites a checkpoint for another layout or format, optimizer state included."""

import dataclasses
from typing import NamedTuple

from megatron.trainer.checkpoint.command_line import add_source_flags, open_source
from megatron.trainer.config.checkpoint import FORMATS
from megatron.trainer.config.flags import FlagValues, Parser, build, flag_name
from megatron.trainer.config.parallel import ParallelConfig
from megatron.trainer.config.pipeline_layout import layout_text
from megatron.trainer.storage.folder import Folder
from megatron.trainer.storage.manifest import Description
from megatron.trainer.storage.schema import Layout
from megatron.trainer.support.errors import UserError
from megatron.trainer.support.messages import notify


class _Target(NamedTuple):
    flag: str
    field: str  # of `ParallelConfig`
    help: str
    aliases: tuple[str, ...] = ()


_TARGETS = (
    _Target("--target-tensor-parallel-size", "tensor_model_parallel_size", "TP size; as saved if left out"),
    _Target(
        "--target-pipeline-parallel-size", "pipeline_model_parallel_size", "PP size; as saved if left out"
    ),
    _Target(
        "--target-expert-model-parallel-size",
        "expert_model_parallel_size",
        "EP size; as saved if left out",
        aliases=("--target-expert-parallel-size",),
    ),
    _Target(
        "--target-expert-tensor-parallel-size",
        "expert_tensor_parallel_size",
        "expert TP size; if left out it follows TP, unless it was saved with another",
    ),
    _Target(
        "--target-num-layers-per-virtual-pipeline-stage",
        "num_layers_per_virtual_pipeline_stage",
        "interleave the stages, in chunks of this many layers",
    ),
    _Target(
        "--target-decoder-first-pipeline-num-layers",
        "decoder_first_pipeline_num_layers",
        "layers of the first stage, if uneven",
    ),
    _Target(
        "--target-decoder-last-pipeline-num-layers",
        "decoder_last_pipeline_num_layers",
        "layers of the last stage, if uneven",
    ),
)


def main(argv: list[str]) -> None:
    args = vars(_parser().parse_args(argv))
    sizes = _given_sizes(args)
    target = Folder(args["save_dir"], "--save-dir")
    target.require_empty()
    checkpoint = open_source(args)
    saved = checkpoint.described()
    if saved.base and args["ckpt_format"] == "torch":
        raise UserError(
            f"{checkpoint.directory} holds only what its run trains, which needs --ckpt-format torch_dist; "
            "export it and import that for a whole checkpoint"
        )
    _require_whole_biased_experts(saved, sizes, args["ckpt_format"])
    layout = _target_layout(saved, sizes)
    if args["ckpt_format"] == "torch" and layout.expert_tensor:
        raise UserError(
            f"--ckpt-format torch cuts experts as TP does; give --target-expert-tensor-parallel-size {layout.tensor}, "
            "or keep torch_dist"
        )
    description = dataclasses.replace(
        saved,
        layout=layout,
        format=args["ckpt_format"],
        arguments=saved.arguments | {"transformer_impl": args["target_transformer_impl"]},
    )
    # New checksums must not vouch for damaged data.
    checkpoint.verify()
    if not checkpoint.is_ours:
        notify(f"{checkpoint.directory} was not saved by megatron-fp8, so only its weights are taken")
    from megatron.trainer.checkpoint.writer import write_checkpoint  # imports torch

    directory = write_checkpoint(target, description, checkpoint.tensors, checkpoint.read_tokenizer_files())
    print(f"wrote {directory}: {layout}, format {description.format}")


def _given_sizes(args: FlagValues) -> dict[str, int]:
    sizes = {}
    for target in _TARGETS:
        size = args[target.field]
        if size is None:
            continue
        if size < 1:
            raise UserError(f"{target.flag} is {size}, but it must be at least 1")
        sizes[target.field] = size
    return sizes


def _require_whole_biased_experts(saved: Description, sizes: dict[str, int], ckpt_format: str) -> None:
    """A run's advice would not do here, where the model is given."""
    if not (saved.model.num_experts and saved.model.add_bias_linear):
        return
    if ckpt_format == "torch" and sizes.get("tensor_model_parallel_size", saved.layout.tensor) > 1:
        raise UserError(
            "--ckpt-format torch cuts experts as TP does, and experts with biases cannot be cut; "
            "keep torch_dist, or give --target-tensor-parallel-size 1"
        )
    if sizes.get("expert_tensor_parallel_size", 1) > 1:
        raise UserError("experts with biases cannot be cut; leave --target-expert-tensor-parallel-size out")


def _target_layout(saved: Description, sizes: dict[str, int]) -> Layout:
    layout = saved.layout
    values: dict[str, int | str | None] = {
        "expert_model_parallel_size": layout.expert,
        "expert_tensor_parallel_size": layout.expert_tensor,
        "tensor_model_parallel_size": layout.tensor,
        "pipeline_model_parallel_size": layout.pipeline,
    }
    # Without any flag about the pipeline, the stages stay exactly as they were.
    if not any("pipeline" in field for field in sizes):
        values["pipeline_model_parallel_layout"] = layout_text(layout.sizes(saved.model.num_layers))
    parallel = build(ParallelConfig, values | sizes)
    try:
        parallel.fit_experts(saved.model)
        parallel.check(saved.model)
    except UserError as error:
        message = str(error)
        for target in _TARGETS:
            message = message.replace(flag_name(target.field), target.flag)
        raise UserError(f"the target layout cannot hold this model: {message}") from None
    return Layout.of(parallel, saved.model)


def _parser() -> Parser:
    parser = Parser(prog="megatron-fp8 reshape", description=(__doc__ or "").partition(": ")[2])
    parser.add_argument("--save-dir", required=True, metavar="DIR", help="a new or empty folder")
    for target in _TARGETS:
        parser.add_argument(
            target.flag, *target.aliases, dest=target.field, type=int, metavar="N", help=target.help
        )
    parser.add_argument(
        "--ckpt-format", choices=FORMATS, default="torch_dist", help="format to write (default: torch_dist)"
    )
    parser.add_argument(
        "--target-transformer-impl",
        choices=["local", "transformer_engine"],
        default="local",
        help="which of Megatron's layers will load per-rank files: they name the norms differently",
    )
    add_source_flags(parser)
    return parser
