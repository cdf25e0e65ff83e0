"""Reads vocabulary files and Hugging Face folders into `tokenizers` objects."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from megatron.trainer.config.data import TokenizerConfig
from megatron.trainer.errors import UserError

# For files that do not say which token has which role.
USUAL_SPELLINGS = {
    "eos": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<EOS>", "<eod>", "<EOD>"),
    "bos": ("<|begin_of_text|>", "<s>", "<bos>"),
    "unk": ("[UNK]", "<unk>"),
    "cls": ("[CLS]", "<cls>", "<CLS>"),
    "sep": ("[SEP]", "<sep>", "<SEP>"),
    "mask": ("[MASK]", "<mask>", "<MASK>"),
    "pad": ("[PAD]", "<pad>", "<PAD>"),
}


def load(config: TokenizerConfig) -> tuple[Tokenizer, dict[str, str]]:
    """The tokenizer, and how it spells each special token that it has."""
    if config.tokenizer_type == "HuggingFaceTokenizer":
        return _pretrained(config.tokenizer_model or "")
    build = _byte_level_bpe if config.tokenizer_type == "GPT2BPETokenizer" else _word_piece
    tokenizer = build(config)
    spellings = _usual_spellings(tokenizer)
    # Only these are read as one token inside a text; "</s>" in a GPT-2 vocabulary is ordinary markup.
    tokenizer.add_special_tokens([s for s in spellings.values() if s.startswith(("[", "<|"))])
    return tokenizer, spellings


def read(flag: str, path: str | Path | None) -> bytes:
    try:
        content = Path(path or "").read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {flag} {path}: {error.strerror}") from None
    if not content:
        raise UserError(f"{flag} {path} is empty; copy or make it again")
    return content


def _lines(flag: str, path: str | None) -> list[str]:
    try:
        text = read(flag, path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{flag} {path} is not UTF-8 text; check the file and --tokenizer-type") from None
    # Not splitlines(): some tokens are characters that it takes for line ends.
    return text.replace("\r\n", "\n").removesuffix("\n").split("\n")


def _json_object(flag: str, path: str | Path | None) -> dict[str, Any]:
    try:
        value = json.loads(read(flag, path))
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise UserError(f"{flag} {path} is not a JSON object; check the file and --tokenizer-type")
    return value


def _byte_level_bpe(config: TokenizerConfig) -> Tokenizer:
    vocabulary = _json_object("--vocab-file", config.vocab_file)
    if not all(isinstance(token, int) and token >= 0 for token in vocabulary.values()):
        raise UserError(
            f"--vocab-file {config.vocab_file} does not map tokens to ids; give a vocab.json, "
            "or read a tokenizer.json with --tokenizer-type HuggingFaceTokenizer"
        )
    merges = []
    for number, line in enumerate(_lines("--merge-file", config.merge_file), 1):
        if not line or (number == 1 and line.startswith("#version")):
            continue
        left, _, right = line.partition(" ")
        if any(token not in vocabulary for token in (left, right, left + right)):
            raise UserError(
                f"--merge-file {config.merge_file}, line {number}: {line[:40]!r} is not a merge of two tokens "
                f"of --vocab-file {config.vocab_file}; give the merges.txt that came with it"
            )
        merges.append((left, right))
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _word_piece(config: TokenizerConfig) -> Tokenizer:
    vocabulary = {token: index for index, token in enumerate(_lines("--vocab-file", config.vocab_file))}
    if "[UNK]" not in vocabulary:
        raise UserError(
            f"--vocab-file {config.vocab_file} has no [UNK] line; "
            f"{config.tokenizer_type} reads BERT's vocab.txt, with one token on each line"
        )
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    lowercase = config.tokenizer_type == "BertWordPieceLowerCase"
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def _pretrained(name: str) -> tuple[Tokenizer, dict[str, str]]:
    path = Path(name) / "tokenizer.json" if Path(name).is_dir() else Path(name)
    if not path.is_file():
        return _through_transformers(name)
    content = read("--tokenizer-model", path)
    try:
        tokenizer = Tokenizer.from_str(content.decode("utf-8-sig"))
    except Exception as error:  # the library raises no narrower type
        raise UserError(
            f"--tokenizer-model {path} is not a tokenizer.json ({error}); "
            "a SentencePiece model needs --tokenizer-type SentencePieceTokenizer"
        ) from None
    spellings = _usual_spellings(tokenizer)
    for settings_file in (path.with_name("tokenizer_config.json"), path.with_name("special_tokens_map.json")):
        settings = _json_object("--tokenizer-model", settings_file) if settings_file.is_file() else {}
        for role in USUAL_SPELLINGS:
            if token := settings.get(f"{role}_token"):
                spellings[role] = token["content"] if isinstance(token, dict) else token
    return tokenizer, spellings


def _through_transformers(name: str) -> tuple[Tokenizer, dict[str, str]]:
    if not Path(name).exists() and (name.startswith(("/", ".", "~")) or name.endswith((".json", ".model"))):
        raise UserError(
            f"--tokenizer-model {name} does not exist; give a tokenizer.json, its folder or a name"
        )
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise UserError(
            f"--tokenizer-model {name} is not a folder with a tokenizer.json; "
            "to fetch or convert it, pip install 'megatron-fp8[huggingface]'"
        ) from None
    try:
        loaded: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        tokenizer = loaded.backend_tokenizer
    except Exception as error:  # the hub client and each tokenizer class have types of their own
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise UserError(
            f"cannot load --tokenizer-model {name} ({reason}); a folder with a tokenizer.json would work"
        ) from None
    tokens = {role: getattr(loaded, f"{role}_token") for role in USUAL_SPELLINGS}
    return tokenizer, {role: str(token) for role, token in tokens.items() if token}


def _usual_spellings(tokenizer: Tokenizer) -> dict[str, str]:
    return {
        role: known[0]
        for role, spellings in USUAL_SPELLINGS.items()
        if (known := [token for token in spellings if tokenizer.token_to_id(token) is not None])
    }
