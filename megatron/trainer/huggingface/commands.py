"""`megatron-fp8 import` and `megatron-fp8 export`. Torch is imported only once their flags are good."""

import shlex

from megatron.trainer.checkpoint.command_line import add_source_flags, open_source
from megatron.trainer.config.architecture.experts import MOST_EXPERTS
from megatron.trainer.config.flags import Parser
from megatron.trainer.families import IMPORTED_TYPES
from megatron.trainer.storage.folder import Folder
from megatron.trainer.support.errors import UserError
from megatron.trainer.support.messages import notify


def import_main(argv: list[str]) -> None:
    parser = Parser(
        prog="megatron-fp8 import",
        description=f"Makes a checkpoint from a Hugging Face model of the types {', '.join(IMPORTED_TYPES)}.",
    )
    parser.add_argument(
        "--hf-model", required=True, metavar="NAME_OR_DIR", help="a folder, or a name on the hub"
    )
    parser.add_argument("--save-dir", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--num-experts",
        type=int,
        metavar="N",
        help="make a dense model a mixture of so many copies of each MLP, which starts at the same loss",
    )
    parser.add_argument(
        "--moe-router-topk", type=int, metavar="N", help="its experts for each token (default: 2)"
    )
    args = parser.parse_args(argv)
    top_k = 2 if args.moe_router_topk is None else args.moe_router_topk
    if args.num_experts is None and args.moe_router_topk is not None:
        raise UserError("--moe-router-topk needs --num-experts")
    if args.num_experts is not None:
        _check_mixture(args.num_experts, top_k)
    target = Folder(args.save_dir, "--save-dir")
    target.require_empty()
    from megatron.trainer.huggingface.importing import import_model
    from megatron.trainer.huggingface.upcycling import Mixture

    mixture = None if args.num_experts is None else Mixture(args.num_experts, top_k)
    directory = import_model(args.hf_model, target, notify, mixture)
    print(f"wrote {directory}; train from it with --pretrained-checkpoint {shlex.quote(str(target.path))}")


def _check_mixture(experts: int, top_k: int) -> None:
    if top_k < 2:
        raise UserError(f"--moe-router-topk {top_k} must be at least 2, or the router cannot learn")
    if experts < top_k:
        raise UserError(f"--num-experts {experts} must be at least --moe-router-topk {top_k}")
    if experts >= MOST_EXPERTS:
        raise UserError(f"--num-experts {experts} must be below {MOST_EXPERTS}")


def export_main(argv: list[str]) -> None:
    parser = Parser(
        prog="megatron-fp8 export",
        description="Writes a checkpoint's weights and tokenizer as a Hugging Face model.",
    )
    parser.add_argument("--save-dir", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16", "fp8"],
        help="if left out, one that rounds no weight; fp8 is for serving",
    )
    parser.add_argument(
        "--scale-rows",
        action="store_true",
        help="with --dtype fp8, a scale for each row even where blocks fit; a server can cut those at any TP",
    )
    parser.add_argument(
        "--max-shard-mb",
        type=float,
        default=2000,
        metavar="X",
        help="size of each weight file (default: 2000)",
    )
    parser.add_argument(
        "--adapter",
        action="store_true",
        help="write a LoRA run's adapters as PEFT's folder, instead of merging them",
    )
    parser.add_argument(
        "--base-dir", metavar="DIR", help="where the base of a run with frozen weights has moved to"
    )
    add_source_flags(parser)
    args = vars(parser.parse_args(argv))
    if not 0 < args["max_shard_mb"] < 1e12:
        raise UserError(f"--max-shard-mb {args['max_shard_mb']:g} is not a size; 2000 would work")
    if args["scale_rows"] and args["dtype"] != "fp8":
        raise UserError("--scale-rows needs --dtype fp8")
    if args["adapter"] and args["dtype"] == "fp8":
        raise UserError("--adapter has no --dtype fp8; drop --adapter, to export the merged model in FP8")
    if args["adapter"] and args["base_dir"]:
        raise UserError("--adapter does not read the base; drop --base-dir")
    target = Folder(args["save_dir"], "--save-dir")
    target.require_empty()
    checkpoint = open_source(args)
    if args["adapter"]:
        from megatron.trainer.huggingface.adapters import export_adapter

        export_adapter(checkpoint, target, args["dtype"], notify)
        print(f"wrote the adapter of {checkpoint.directory} to {target.path}")
        return
    from megatron.trainer.checkpoint.base import with_base_dir
    from megatron.trainer.huggingface.exporting import export_model

    shard_bytes = int(args["max_shard_mb"] * 1e6)
    architecture = export_model(
        with_base_dir(checkpoint, args["base_dir"]),
        target,
        dtype_name=args["dtype"],
        shard_bytes=shard_bytes,
        notify=notify,
        scale_rows=args["scale_rows"],
    )
    print(f"wrote {checkpoint.directory} to {target.path} as a {architecture}")
