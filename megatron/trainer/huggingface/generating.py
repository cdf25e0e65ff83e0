"""`megatron-fp8 generate`: what a checkpoint says. It is exported to a temporary folder, and transformers decodes."""

import json
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron.trainer.checkpoint.command_line import add_source_flags, open_source
from megatron.trainer.config.data import TokenizerConfig
from megatron.trainer.config.flags import Parser, add_flags, build, flag
from megatron.trainer.corpus.chats.conversation import JsonObject
from megatron.trainer.corpus.chats.serving import next_prompt
from megatron.trainer.storage.files import scratch_folder
from megatron.trainer.storage.folder import Folder
from megatron.trainer.support.errors import UserError
from megatron.trainer.support.messages import WarningText, notify
from megatron.trainer.support.terminal import printable
from megatron.trainer.tokenizers.kinds import Tokenizer, build_tokenizer

_LARGEST_CONVERSATION = 8 << 20
_ADAPTER_CONFIG = "adapter_config.json"
_SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


@dataclass
class Decoding:
    """Decoding.
    It is greedy unless --temperature, --top-k or --top-p is given.
    """

    max_new_tokens: int = flag(128, "the most tokens to write", at_least=1)
    temperature: float | None = flag(None, "divides the logits before sampling; 0 is greedy", at_least=0)
    top_k: int | None = flag(None, "sample from so many of the likeliest tokens; 0 for all", at_least=0)
    top_p: float | None = flag(
        None, "sample from the likeliest tokens that sum to this probability", at_least=0
    )
    repetition_penalty: float | None = flag(
        None, "above 1, makes a token rarer once it is there", at_least=0.01
    )
    seed: int = flag(1234, "seed of the sampling", at_least=0, below=2**32)
    chat_template: bool = flag(
        True, "go on from the prompt as it is, even if there is a chat template", off=["--no-chat-template"]
    )
    chat_template_kwargs: str = flag("{}", "variables for the chat template, as a JSON object")
    json: bool = flag(False, "print prompt_ids, ids and text as JSON")

    def __post_init__(self) -> None:
        if (self.top_p or 0) > 1:
            raise UserError(f"--top-p {self.top_p:g} is a probability; give one up to 1, such as 0.9")

    def options(self) -> dict[str, float]:
        """For transformers. What is not given is neutral."""
        options = {"repetition_penalty": self.repetition_penalty or 1.0}
        asks_for_sampling = any(value is not None for value in (self.temperature, self.top_k, self.top_p))
        if self.temperature == 0 or not asks_for_sampling:
            return options | {"do_sample": False}
        return options | {
            "do_sample": True,
            "temperature": self.temperature or 1.0,
            "top_k": self.top_k or 0,
            "top_p": 1.0 if self.top_p is None else self.top_p,
        }


def main(argv: list[str]) -> None:
    parser = Parser(
        prog="megatron-fp8 generate", description="Prints what a checkpoint or an export answers."
    )
    # As bytes, because the parser takes a string that starts with ~/ for a path.
    parser.add_argument(
        "--prompt",
        type=os.fsencode,
        metavar="TEXT",
        help="the user's message, or a text's start",
    )
    parser.add_argument(
        "--system", type=os.fsencode, metavar="TEXT", help="a system prompt, for a chat model"
    )
    parser.add_argument(
        "--conversation", metavar="FILE", help="a JSON object with the earlier messages, and any tools"
    )
    parser.add_argument(
        "--base-dir",
        metavar="DIR",
        help="where a checkpoint's base has moved to, or the export that an exported adapter goes over",
    )
    add_flags(parser, Decoding)
    add_source_flags(parser)
    parser.usage = "%(prog)s --load-dir DIR --prompt TEXT [FLAGS]"
    args = vars(parser.parse_args(argv))
    decoding = build(Decoding, args)
    record = _record(args["conversation"], args["system"], args["prompt"])
    is_adapter = Path(args["load_dir"], _ADAPTER_CONFIG).is_file()
    if is_adapter or Path(args["load_dir"], "config.json").is_file():
        if args["ckpt_step"] is not None:
            raise UserError(
                f"--load-dir {args['load_dir']} is an export, which has no steps; drop --ckpt-step"
            )
        folder = Path(args["load_dir"])
        if args["base_dir"] and not is_adapter:
            raise UserError(f"--load-dir {folder} is a whole model, which has no base; drop --base-dir")
        _generate(
            folder, None, record, decoding, base=_base_of(folder, args["base_dir"]) if is_adapter else None
        )
        return
    checkpoint = open_source(args)
    if checkpoint.described().model.family == "bert":
        raise UserError(f"{checkpoint.directory} is a BERT, which fills in masks and writes no text")
    from megatron.trainer.checkpoint.base import with_base_dir
    from megatron.trainer.huggingface.exporting import export_model

    config = build(TokenizerConfig, checkpoint.tokenizer_flags())
    if config.tokenizer_type is None:
        raise UserError(
            f"{checkpoint.directory} holds no tokenizer; export it, and add the tokenizer's files there"
        )
    lineage = with_base_dir(checkpoint, args["base_dir"])
    with scratch_folder() as scratch:
        export_model(
            lineage, Folder(scratch, "TMPDIR"), dtype_name=None, shard_bytes=2 * 10**9, notify=_warn_only
        )
        is_converted = Path(scratch, "tokenizer.json").is_file()
        _generate(scratch, None if is_converted else build_tokenizer(config), record, decoding)


def _base_of(adapter: Path, given: str | None) -> str:
    from megatron.trainer.huggingface.files import read_json

    base = given or read_json(adapter / _ADAPTER_CONFIG).get("base_model_name_or_path")
    if not base:
        raise UserError(
            f"the adapter in {adapter} names no base model; give that model's export as --base-dir"
        )
    if given and not Path(given, "config.json").is_file():
        raise UserError(
            f"--base-dir {given} has no config.json; an adapter goes over a Hugging Face model, such as an export"
        )
    return base


def _load_model(folder: Path, base: str | None) -> Any:
    """With a `base`, the folder holds an adapter."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(
        base or folder, torch_dtype="auto", trust_remote_code=False
    )
    if base is None:
        return model
    import peft

    from megatron.trainer.huggingface.files import ADAPTER_WEIGHTS, tensors_of

    table = model.get_input_embeddings()
    (name,) = (name for name, module in model.named_modules() if module is table)
    tensors = tensors_of(folder / ADAPTER_WEIGHTS)
    trained = tensors.get(f"base_model.model.{name}.weight")
    if trained is not None:  # the vocabulary may have grown
        model.resize_token_embeddings(trained.shape[0], mean_resizing=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        try:
            adapted = peft.PeftModel.from_pretrained(model, str(folder))
        except UserWarning:
            raise UserError(
                f"the adapter in {folder} was not made for {base}, which has more layers"
            ) from None
        except (KeyError, TypeError) as error:
            raise UserError(f"{folder / _ADAPTER_CONFIG} has a value that PEFT refuses: {error!r}") from None
    loaded = {name.replace(".default.", ".") for name in adapted.state_dict()}
    # PEFT joins the experts' under other names.
    if dropped := [
        name for name in tensors if ".lora_A." in name and ".experts." not in name and name not in loaded
    ]:
        raise UserError(
            f"PEFT {peft.__version__} dropped the adapter of {dropped[0].partition('.lora_A')[0]}. Either {base} has "
            "no such module, or it lies beside experts, which needs PEFT 0.22; the run's checkpoint needs no PEFT"
        )
    return adapted.get_base_model()


def _record(path: str | None, system: bytes | None, prompt: bytes | None) -> JsonObject:
    """The conversation so far, as `preprocess --chat` would take it."""
    record: JsonObject = {"messages": []}
    if path is not None:
        try:
            with open(path, "rb") as file:
                record = json.loads(file.read(_LARGEST_CONVERSATION))
        except (OSError, ValueError, RecursionError) as error:
            limit = f"{_LARGEST_CONVERSATION >> 20} MB"
            raise UserError(f"cannot read --conversation {path} as JSON of up to {limit}: {error}") from None
        if not (isinstance(record, dict) and isinstance(record.get("messages"), list)):
            raise UserError(f'--conversation {path} must hold one JSON object such as {{"messages": [...]}}')
    if prompt is not None:
        record["messages"].append({"role": "user", "content": prompt.decode(errors="replace")})
    if not record["messages"]:
        raise UserError("there is nothing to answer; give --prompt TEXT")
    if system is not None:
        record["messages"].insert(0, {"role": "system", "content": system.decode(errors="replace")})
    return record


def _without_end(encoded: Mapping[str, list[int]]) -> list[int]:
    """Some tokenizers close each text with an end token, after which a model would start another."""
    ids = encoded["input_ids"]
    is_added = encoded["special_tokens_mask"]
    own = [place for place, added in enumerate(is_added) if not added]
    return ids[: own[-1] + 1] if own else ids


def _warn_only(text: str) -> None:
    """The export's notes are about files that nobody sees."""
    if isinstance(text, WarningText):
        notify(text)


def _generate(
    folder: Path, ours: Tokenizer | None, record: JsonObject, decoding: Decoding, base: str | None = None
) -> None:
    """`ours` stands in for a tokenizer that transformers cannot read. An adapter's folder needs its `base`."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        theirs: Any = (
            None if ours else transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        )
        is_chat = bool(theirs is not None and theirs.chat_template and decoding.chat_template)
        messages = record["messages"]
        stops: list[int] = []
        if is_chat:
            prompt, stops = next_prompt(folder, record, decoding.chat_template_kwargs)
        elif len(messages) > 1 or len(record) > 1:
            raise UserError("--system and --conversation need a chat template; put that text into --prompt")
        elif ours:
            prompt = ours.encode_batch([messages[0]["content"]])[0]
        else:
            prompt = _without_end(theirs(messages[0]["content"], return_special_tokens_mask=True))
        model = _load_model(folder, base)
    except UserError:
        raise
    except Exception as error:  # templates, loaders and quantizers have types of their own
        raise UserError(f"transformers cannot use --load-dir: {' '.join(str(error).split())}") from None
    if not prompt:
        raise UserError("--prompt has no tokens; give the start of a text")
    if (room := model.config.max_position_embeddings - len(prompt)) < 1:
        raise UserError(
            f"--prompt has {len(prompt):,} tokens, and the model's length is {room + len(prompt):,}; shorten it"
        )
    # Of the model's own settings only its special tokens count: min_p, beams or banned tokens would change the text.
    model.generation_config = transformers.GenerationConfig(
        **{name: getattr(model.generation_config, name) for name in _SPECIAL_IDS}
    )
    own_stops = model.generation_config.eos_token_id
    if isinstance(own_stops, int):
        stops.append(own_stops)
    elif own_stops:
        stops += own_stops
    model.generation_config.eos_token_id = stops or None
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(decoding.seed)
    inputs = torch.tensor([prompt], device=model.device)
    most = min(decoding.max_new_tokens, room)
    try:
        whole = model.generate(
            inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=most, **decoding.options()
        )
    except (ImportError, RuntimeError, ValueError) as error:
        raise UserError(f"transformers cannot generate: {' '.join(str(error).split())}") from None
    ids = whole[0, len(prompt) :].tolist()
    shown = [token for token in ids if token not in stops] if is_chat else prompt + ids
    text = ours.decode(shown) if ours else theirs.decode(shown, skip_special_tokens=True)
    print(json.dumps({"prompt_ids": prompt, "ids": ids, "text": text}) if decoding.json else printable(text))
    if len(ids) == room < decoding.max_new_tokens:
        notify(f"stopped at the model's length of {room + len(prompt):,} tokens")
