"""The `megatron-fp8` command. Each subcommand is imported only when it runs."""

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib import metadata

from megatron.trainer.errors import UserError
from megatron.trainer.imports import heavy_imports
from megatron.trainer.notices import drop_unwritable_output, say_once

# name: (module under megatron.trainer, its function of the remaining arguments, summary)
COMMANDS = {
    "pretrain-gpt": ("entry", "pretrain_gpt", "train a GPT model, alone or under torchrun"),
    "pretrain-bert": ("entry", "pretrain_bert", "train a BERT model, alone or under torchrun"),
    "train-tokenizer": ("data.train_tokenizer", "main", "train a SentencePiece tokenizer on text"),
    "preprocess": ("data.preprocess", "main", "tokenize a corpus into .bin and .idx files"),
    "plan": ("plan.command", "main", "work out a run's memory, traffic and step time, and the best layouts"),
    "doctor": ("doctor.command", "main", "describe this machine; under torchrun, check and time the links"),
    "compare": ("compare.command", "main", "set runs side by side, as a table and as a page or picture"),
    "inspect": ("checkpoint.inspection", "main", "describe a checkpoint and check its integrity"),
    "reshape": ("checkpoint.reshape", "main", "rewrite a checkpoint for another layout or format"),
    "import": ("checkpoint.huggingface.commands", "import_main", "read a Hugging Face model"),
    "export": ("checkpoint.huggingface.commands", "export_main", "write a Hugging Face model"),
}


def main(argv: Sequence[str] | None = None) -> None:
    run(_dispatch, argv)


def run(command: Callable[[list[str]], None], argv: Sequence[str] | None = None) -> None:
    """Runs a command, and turns a `UserError` into one message and exit status 2."""
    try:
        command(list(sys.argv[1:] if argv is None else argv))
    except UserError as error:
        say_once(f"error: {error}")
        sys.exit(2)
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        print(
            "error: this megatron-core imports triton even on a CPU; run pip install triton", file=sys.stderr
        )
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        sys.exit(141)
    finally:
        drop_unwritable_output()


def _dispatch(argv: list[str]) -> None:
    if not argv or argv[0] in ("-h", "--help"):
        rows = "\n".join(f"  {name:<17}{summary}" for name, (_, _, summary) in COMMANDS.items())
        print(f"usage: megatron-fp8 COMMAND [--help] ...\n\ncommands:\n{rows}")
    elif argv[0] == "--version":
        print(metadata.version("megatron-fp8"))
    elif argv[0] in COMMANDS:
        module, function, _ = COMMANDS[argv[0]]
        with heavy_imports():
            command = getattr(importlib.import_module(f"megatron.trainer.{module}"), function)
        command(argv[1:])
    else:
        raise UserError(f"unknown command {argv[0]!r}; the commands are {', '.join(COMMANDS)}")


if __name__ == "__main__":
    main()
