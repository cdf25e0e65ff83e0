"""The tokenizer of an exported model, as the files that `AutoTokenizer` reads."""

import json
from collections.abc import Callable
from typing import Any

from sentencepiece import SentencePieceProcessor
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

from megatron.trainer.checkpoint.reader import Checkpoint
from megatron.trainer.config.data import TokenizerConfig
from megatron.trainer.config.flags import build
from megatron.trainer.config.model import ModelConfig
from megatron.trainer.data.chat_template import ChatTemplate
from megatron.trainer.data.tokenizers import build_tokenizer
from megatron.trainer.support.errors import UserError

_SPACE = "\u2581"
# Where a SentencePiece model's own normalization would show: spacing, digits, width, ligatures, rare script.
_PROBE = "  The quick  brown fox,\n\tborn 1984, said: \u201c\ufb01ne caf\u00e9 \uff21\u4e16\u754c\U0001f600\u201d. "


def tokenizer_for_export(
    checkpoint: Checkpoint, notify: Callable[[str], None]
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The special ids for `config.json`, and the tokenizer's files by name."""
    config = build(TokenizerConfig, checkpoint.tokenizer_flags())
    files = {
        name.removeprefix("tokenizer/"): data for name, data in checkpoint.read_tokenizer_files().items()
    }
    ids = dict(build_tokenizer(config).special_ids) if config.tokenizer_type else {}
    description = checkpoint.described()
    # An imported model's own tokenizer goes back as it came. The first release's imports have a generation config.
    is_imported = description.huggingface or "generation_config.json" in files
    is_ours = (
        not is_imported or "tokenizer.json" not in files or description.huggingface.get("tokenizer_replaced")
    )
    if not files:
        notify(f"{checkpoint.directory} holds no tokenizer files, so the export has none")
        ids.pop("pad", None)  # NullTokenizer's is its end-of-document id, whose embedding must train
    elif "tokenizer.json" not in files and "tokenizer.model" in files:
        model = SentencePieceProcessor(model_proto=files["tokenizer.model"])
        ids |= {
            role: token
            for role, token in {"bos": model.bos_id(), "unk": model.unk_id()}.items()
            if token >= 0
        }
        converted = _from_sentencepiece(
            model, ids.get("mask") if description.model.family == "bert" else None
        )
        is_exact = converted.encode(_PROBE).ids == model.encode(_PROBE)
        if is_exact and max(ids.values()) < model.get_piece_size():
            settings: dict[str, Any] = {
                f"{role}_token": model.id_to_piece(token) for role, token in ids.items() if role != "eod"
            }
            settings |= {"eos_token": model.id_to_piece(ids["eod"])} if "eod" in ids else {}
            settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
            files["tokenizer.json"] = converted.to_str().encode()
            files["tokenizer_config.json"] = json.dumps(settings, indent=2).encode()
        else:
            notify(
                "the SentencePiece model normalizes text or has appended tokens, which a tokenizer.json would "
                "not repeat exactly; the export has only tokenizer.model, for the sentencepiece library"
            )
    if is_ours and "tokenizer.json" in files:
        _match_training(files, description.model, ids)
    special = {"bos": ids.get("bos", ids.get("eod")), "eos": ids.get("eod"), "pad": ids.get("pad")}
    return {f"{role}_token_id": token for role, token in special.items()}, files


def end_of_turn(checkpoint: Checkpoint, notify: Callable[[str], None]) -> int | None:
    warning = "warning: the model was trained on conversations, and may not stop after an answer"
    try:
        template = ChatTemplate(build_tokenizer(build(TokenizerConfig, checkpoint.tokenizer_flags())))
    except UserError as error:
        notify(f"{warning}: {error}")
        return None
    if template.end_id is None:
        notify(f"{warning}: the chat template ends one in {template.closer!r}, which is no special token")
    return template.end_id


def _match_training(files: dict[str, bytes], model: ModelConfig, ids: dict[str, int]) -> None:
    """Gives the tokenizer the model's length, and for BERT the frame of its training samples."""
    settings = json.loads(files.get("tokenizer_config.json", "{}"))
    settings["model_max_length"] = model.max_position_embeddings
    if model.family == "bert":
        tokenizer = Tokenizer.from_str(files["tokenizer.json"].decode())
        cls, sep = (
            {"id": role, "ids": [ids[role]], "tokens": [tokenizer.id_to_token(ids[role])]}
            for role in ("cls", "sep")
        )
        tokenizer.post_processor = processors.TemplateProcessing(
            single="cls $A sep", pair="cls $A sep $B:1 sep:1", special_tokens=[cls, sep]
        )
        files["tokenizer.json"] = tokenizer.to_str().encode()
        settings["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
        settings |= {f"{role}_token": tokenizer.id_to_token(ids[role]) for role in ("cls", "sep", "mask")}
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"  # another class would put its own frame back
    files["tokenizer_config.json"] = json.dumps(settings, indent=2).encode()


def _from_sentencepiece(model: SentencePieceProcessor, mask: int | None) -> Tokenizer:
    tokens = range(model.get_piece_size())
    pieces = [(model.id_to_piece(token), model.get_score(token)) for token in tokens]
    ids = {piece: token for token, (piece, _) in enumerate(pieces)}
    special = [piece for piece, token in ids.items() if model.is_control(token) or model.is_unknown(token)]
    has_bytes = any(model.is_byte(token) for token in tokens)
    # A BPE model's scores are its merges' ranks, negated; a unigram model's are log probabilities.
    if all(score.is_integer() for _, score in pieces):
        ranked = sorted((item for item in pieces if item[0] not in special), key=lambda item: -item[1])
        halves = ((piece[:cut], piece[cut:]) for piece, _ in ranked for cut in range(1, len(piece)))
        merges = [(left, right) for left, right in halves if left in ids and right in ids]
        unknown = model.id_to_piece(model.unk_id())
        tokenizer = Tokenizer(
            models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=has_bytes)
        )
    else:
        tokenizer = Tokenizer(models.Unigram(pieces, model.unk_id(), has_bytes))
    leading = int(model.encode("a", out_type=str)[0].startswith(_SPACE))
    masks = [piece for piece, token in ids.items() if token == mask]
    # In training, the mask took the place of a token along with its leading space.
    swallowing = [normalizers.Replace(_SPACE + piece, piece) for piece in masks]
    tokenizer.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(_SPACE)] * leading, normalizers.Replace(" ", _SPACE), *swallowing]
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", leading, 0)])
    tokenizer.add_special_tokens(
        [AddedToken(piece, special=True, normalized=piece in masks) for piece in special]
    )
    return tokenizer
