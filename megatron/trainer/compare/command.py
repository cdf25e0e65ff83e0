"""The command line of `megatron-fp8 compare`."""

from pathlib import Path

from megatron.trainer.compare.runs import read_groups
from megatron.trainer.compare.table import tabulate
from megatron.trainer.config.flags import Parser
from megatron.trainer.support.errors import UserError


def main(argv: list[str]) -> None:
    parser = Parser(
        prog="megatron-fp8 compare",
        description="Compares runs with the first. Files named NAME.seedN.jsonl are averaged as one.",
    )
    parser.add_argument(
        "runs", nargs="+", type=Path, metavar="RUN", help="a --metrics-file, or a folder with metrics.jsonl"
    )
    parser.add_argument("--output", "-o", type=Path, help="also write a self-contained .html page, or a .png")
    args = parser.parse_args(argv)
    output: Path | None = args.output
    if output is not None and output.suffix.lower() not in (".html", ".png"):
        raise UserError(f"--output {output} must end in .html or .png")
    groups = read_groups(args.runs)
    print(table := tabulate(groups))
    if output is None:
        return
    try:
        from megatron.trainer.compare import picture
    except ImportError:
        raise UserError("--output needs the matplotlib package; run `pip install matplotlib`") from None
    is_page = output.suffix.lower() == ".html"
    content = (
        picture.page(groups, table).encode(errors="replace")
        if is_page
        else picture.render(groups, table.field, "png")
    )
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_bytes(content)
    except OSError as error:
        raise UserError(f"--output {output} cannot be written: {error.strerror}") from None
