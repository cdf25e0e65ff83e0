"""Megatron-LM's flags that are not fields of our configs. Each is translated, noted or refused; none is ignored."""

import dataclasses
import difflib
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from megatron.trainer.arguments.megatron_catalog import NOTED, REFUSED
from megatron.trainer.support.errors import Problems, UserError
from megatron.trainer.support.quiet import quiet_megatron

# Older or shorter spellings of flags that we have.
_SPELLINGS = {
    "--fp8-hybrid": "--fp8-format hybrid",
    "--fp8-e4m3": "--fp8-format e4m3",
    "--enable-cuda-graph": "--cuda-graph-impl local",
    "--use-custom-fsdp": "--use-megatron-fsdp",
    "--use-layer-wise-distributed-optimizer": "--use-distributed-optimizer",
    "--msamp": "--fp8-opt-level O3",
    "--grad-reduce-in-bf16": "--main-grads-dtype bf16 --no-fp8-grad-reduce",
    "--accumulate-allreduce-grads-in-fp32": "--main-grads-dtype fp32 --no-fp8-grad-reduce",
    "--checkpoint-activations": "--recompute-granularity full --recompute-method uniform",
    "--recompute-activations": "--recompute-granularity selective",
    "--use-rotary-position-embeddings": "--position-embedding-type rope",
    "--activations-checkpoint-method": "--recompute-granularity full --recompute-method",
    "--activations-checkpoint-num-layers": "--recompute-num-layers",
    "--model-parallel-size": "--tensor-model-parallel-size",
    "--batch-size": "--micro-batch-size",
    "--warmup": "--lr-warmup-fraction",
    "--null-tokenizer-eod-id": "--eod-token",
}

# Ways of saying one thing. A launch script gives one and its user another, so the last wins.
ALTERNATIVES = (
    {"--train-iters", "--train-samples", "--train-epochs"},
    {"--lr-decay-iters", "--lr-decay-samples"},
    {"--lr-wsd-decay-iters", "--lr-wsd-decay-samples"},
    {"--lr-warmup-fraction", "--lr-warmup-iters", "--lr-warmup-samples"},
    {"--num-layers-per-virtual-pipeline-stage", "--num-virtual-stages-per-pipeline-rank"},
    {"--data-path", "--data-args-path", "--mock-data"},
    {"--rampup-batch-size", "--step-batch-size-schedule"},
)

_DROPLESS = "no token is ever dropped or padded to a capacity; drop the flag"
_NO_FP16 = "training in FP16 with loss scaling is not supported; use --bf16"
_OTHER_MODEL = "it makes another model, which this trainer cannot train"
_STATE = "choose the optimizer's precision with --fp8-opt-level"
_STATE_TYPES = ("--main-params-dtype", "--exp-avg-dtype", "--exp-avg-sq-dtype")


class _Unsupported(NamedTuple):
    advice: str
    neutral: tuple[str, ...] = ()  # the values at which the flag changes nothing, and is taken


class Translation(NamedTuple):
    clauses: list[list[str]]  # each known flag with its values
    notices: list[str]
    refused: list[str]  # what is wrong with the other flags


_UNSUPPORTED = {
    "--muon-tp-mode": _Unsupported(
        "each matrix is orthogonalized whole, so that TP changes no result; drop the flag",
        neutral=("duplicated", "distributed", "auto", "layer_sharded"),
    ),
    "--muon-scalar-optimizer": _Unsupported(
        "what Muon does not update gets AdamW", neutral=("adam", "adamw")
    ),
    "--moe-expert-capacity-factor": _Unsupported(_DROPLESS),
    "--moe-pad-expert-input-to-capacity": _Unsupported(_DROPLESS),
    "--moe-token-drop-policy": _Unsupported(_DROPLESS, neutral=("probs",)),
    "--moe-layer-recompute": _Unsupported("use --recompute-granularity full"),
    "--moe-use-upcycling": _Unsupported(
        "import --num-experts turns a dense Hugging Face model into a mixture"
    ),
    "--fp8": _Unsupported("choose what is in FP8 with --fp8-opt-level O1, O2 or O3; O2 suits most runs"),
    "--fp16": _Unsupported(_NO_FP16),
    "--fp16-lm-cross-entropy": _Unsupported("the loss is computed in FP32; drop the flag"),
    "--loss-scale": _Unsupported(_NO_FP16, neutral=("1",)),
    "--initial-loss-scale": _Unsupported(_NO_FP16, neutral=("4294967296",)),
    "--min-loss-scale": _Unsupported(_NO_FP16, neutral=("1",)),
    "--loss-scale-window": _Unsupported(_NO_FP16, neutral=("1000",)),
    "--hysteresis": _Unsupported(_NO_FP16, neutral=("2",)),
    "--fp8-interval": _Unsupported("scales are updated every step; drop the flag", neutral=("1",)),
    "--no-fp8-wgrad": _Unsupported(
        "all three GEMMs of a layer are FP8; --first-last-layers-bf16 spares whole layers"
    ),
    "--use-precision-aware-optimizer": _Unsupported(_STATE),
    **dict.fromkeys(_STATE_TYPES, _Unsupported(_STATE, neutral=("fp32",))),
    "--use-torch-fsdp2": _Unsupported("give --use-megatron-fsdp, which shards the same things"),
    "--outer-dp-sharding-strategy": _Unsupported(
        "each instance holds the whole state; give fewer instances", neutral=("no_shard",)
    ),
    "--use-legacy-models": _Unsupported("the model is always Megatron Core's, whose checkpoints differ"),
    "--squared-relu": _Unsupported(_OTHER_MODEL),
    "--dataloader-type": _Unsupported("each epoch is shuffled by --seed; give single", neutral=("single",)),
    "--weight-decay-incr-style": _Unsupported(
        "weight decay is constant; give --weight-decay", neutral=("constant",)
    ),
    "--sgd-momentum": _Unsupported("the optimizer is AdamW or Muon; drop the flag", neutral=("0.9",)),
    "--timing-log-level": _Unsupported("the summary gives each link's time; drop the flag", neutral=("0",)),
    "--dist-ckpt-strictness": _Unsupported(
        "a missing tensor is always an error", neutral=("assume_ok_unexpected", "raise_all")
    ),
    "--vocab-extra-ids": _Unsupported("add the tokens to the tokenizer itself", neutral=("0",)),
    "--num-dataset-builder-threads": _Unsupported("use --build-data-cache-only beforehand", neutral=("1",)),
    "--encoder-tensor-model-parallel-size": _Unsupported(
        "encoder-decoder models are not supported", neutral=("0",)
    ),
    "--encoder-pipeline-model-parallel-size": _Unsupported(
        "encoder-decoder models are not supported", neutral=("0",)
    ),
    "--account-for-embedding-in-pipeline-split": _Unsupported("use --decoder-first-pipeline-num-layers"),
    "--account-for-loss-in-pipeline-split": _Unsupported("use --decoder-last-pipeline-num-layers"),
    "--distribute-saved-activations": _Unsupported("use --sequence-parallel"),
    # Other trainers' flags for LoRA.
    **dict.fromkeys(("--lora", "--lora-r", "--use-peft"), _Unsupported("--lora-rank N trains adapters")),
    **dict.fromkeys(("--target-modules", "--lora-target-modules"), _Unsupported("give --lora-modules")),
    "--lora-dropout": _Unsupported("adapters have no dropout of their own; drop the flag", neutral=("0",)),
    "--modules-to-save": _Unsupported("--lora-train-embeddings trains the embedding and the head too"),
    "--base-dir": _Unsupported("a run that resumes takes its base's new place as --pretrained-checkpoint"),
    "--log-num-zeros-in-grad": _Unsupported("--fp8-stats-interval reports underflow"),
}


def translate(argv: Sequence[str], known: Collection[str]) -> Translation:
    """Puts a command line in terms of the `known` flags."""
    kept: list[list[str]] = []
    notices = []
    refused = []
    for name, *values in _clauses(argv):
        if re.match("--(moe-|num-experts$)", name) and values in (["None"], ["False"]):
            continue  # as a script that prints all of Megatron's settings writes one that is off
        if [name, *values] == ["--ckpt-format", "fsdp_dtensor"]:
            notices.append(
                "--ckpt-format fsdp_dtensor changes nothing: every strategy saves the same checkpoints"
            )
        elif name in _SPELLINGS:
            kept += _clauses([*_SPELLINGS[name].split(), *values])
        elif name in known or name == "--no-position-embedding":
            kept.append([name, *values])
        elif name in NOTED and bool(values) == NOTED[name].takes_value:
            notices.append(f"{name} changes nothing: {NOTED[name].reason}")
        elif reason := _refusal(name, values, known):
            refused.append(f"{' '.join([name, *values])}: {reason}")
    engine = ["--transformer-impl", "transformer_engine"]
    if "--msamp" in argv and engine in kept:
        notices.append(
            "--msamp runs this trainer's own FP8 layers at level O3, instead of Transformer Engine's"
        )
        kept = [clause for clause in kept if clause != engine]
    kept = _without_position_table(kept)
    notices += _drop_earlier_fp8_dp(kept)
    for names in ALTERNATIVES:
        given = [clause[0] for clause in kept if clause[0] in names]
        for loser in sorted(set(given) - set(given[-1:])):
            notices.append(f"{given[-1]} replaces the earlier {loser}")
            kept = [clause for clause in kept if clause[0] != loser]
    return Translation(list(map(_joined, kept)), notices, refused)


def _joined(clause: list[str]) -> list[str]:
    """`--flag=value` keeps a value such as -1,0 from being taken for a flag."""
    return ["=".join(clause)] if len(clause) == 2 and clause[0] != "-h" else clause


def check_state_types(argv: Sequence[str], level: str | None) -> None:
    """FP32 is the default of these flags, but O2 and O3 would not give it. The level may be a checkpoint's."""
    if level not in ("O2", "O3"):
        return
    problems = Problems(
        f"{name} fp32: --fp8-opt-level {level} keeps the optimizer's state narrower; drop the flag, or give O1"
        for name, *values in _clauses(argv)
        if name in _STATE_TYPES and values == ["fp32"]
    )
    problems.raise_all()


def _clauses(argv: Sequence[str]) -> list[list[str]]:
    """Each flag with its values."""
    clauses: list[list[str]] = []
    for word in argv:
        if re.match(r"--?[A-Za-z]", word):
            clauses.append(word.split("=", 1))
        elif clauses:
            clauses[-1].append(word)
        else:
            raise UserError(f"{word!r} is not a flag, and comes before any; --help lists the flags")
    return clauses


def _drop_earlier_fp8_dp(clauses: list[list[str]]) -> list[str]:
    """A launch script names its links, and its user then asks for wide gradients. Returns a notice if so."""
    rivals = [clause for clause in clauses if clause[0] in ("--fp8-comm", "--no-fp8-grad-reduce")]
    links = [clause for clause in rivals if clause[0] == "--fp8-comm"]
    if not links or links[-1] is rivals[-1] or "dp" not in links[-1]:
        return []
    links[-1][1:] = [link for link in links[-1][1:] if link != "dp"] or ["none"]
    return ["the gradients are not sent in FP8, although an earlier --fp8-comm names dp"]


def _without_position_table(clauses: list[list[str]]) -> list[list[str]]:
    """--no-position-embedding drops the learned table, and leaves rotary positions on."""
    if ["--no-position-embedding"] not in clauses:
        return clauses
    rest = [clause for clause in clauses if clause != ["--no-position-embedding"]]
    chosen = [clause[1:] for clause in rest if clause[0] == "--position-embedding-type"][-1:]
    if chosen == [["learned_absolute"]]:
        raise UserError(
            "--no-position-embedding contradicts --position-embedding-type learned_absolute; drop one"
        )
    return rest if chosen else [*rest, ["--position-embedding-type", "none"]]


def _refusal(name: str, values: list[str], known: Collection[str]) -> str | None:
    if entry := NOTED.get(name) or REFUSED.get(name):
        if len(values) == 1 and _same(values[0], entry.default):
            return None
        if name in REFUSED:
            return entry.reason
        return "takes one value" if entry.takes_value else "takes no value"
    if name in _UNSUPPORTED:
        advice, neutral = _UNSUPPORTED[name]
        return None if len(values) == 1 and any(_same(values[0], value) for value in neutral) else advice
    defaults = _megatron_core_defaults()
    if name in defaults:
        if len(values) == 1 and _same(values[0], defaults[name]):
            return None
        return _why_unsupported(name[2:].replace("-", "_"))
    close = difflib.get_close_matches(name.replace("_", "-"), known, n=1, cutoff=0.8)
    if close:
        return f"unknown flag; did you mean {close[0]}?"
    return "unknown or unsupported flag; --help lists the flags"


def _why_unsupported(field: str) -> str:
    from fp8.mcore.compat import config_fields

    kind = config_fields.kind_of(field, has_experts=True)
    if kind in (config_fields.MODEL_OPTIONS, config_fields.OTHER_MODELS):
        return _OTHER_MODEL
    if kind == config_fields.HARMLESS and not field.startswith(("fp8_", "fp4_", "tp_only_amax")):
        return "this Megatron option is not supported; by itself it changes no result, so it can be dropped"
    return "this Megatron option is not supported, and a run without it may train differently"


def _same(first: str, second: str) -> bool:
    try:
        return float(first) == float(second)
    except ValueError:
        return first == second


def _megatron_core_defaults() -> dict[str, str]:
    """Each version of Megatron-LM derives flags from these fields. Importing them takes some seconds."""
    with quiet_megatron():
        from megatron.core.distributed import DistributedDataParallelConfig
        from megatron.core.optimizer import OptimizerConfig
        from megatron.core.transformer.transformer_config import TransformerConfig
    configs = (DistributedDataParallelConfig, OptimizerConfig, TransformerConfig)
    fields = (field for config in configs for field in dataclasses.fields(config))
    return {
        "--" + field.name.replace("_", "-"): str(field.default) for field in fields if field.name[0] != "_"
    }
