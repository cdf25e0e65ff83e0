"""The models and flags that the GPU check trains. The tests also run all of them on simulated GPUs."""

from tests.support import families
from tests.support.experts import BALANCED, EP2
from tests.support.muon import MUON
from tests.support.training import INTERLEAVED, PP2, SP, TINY, TP2

BASE = f"{TINY} --hidden-size 256 --seq-length 64 --train-iters 4 --lr 2e-4"
LLAMA = "--swiglu --normalization RMSNorm --position-embedding-type rope --group-query-attention --num-query-groups 2"
# At the usual start these two have branches far larger than their embeddings, and FP8's noise alone nears the limit.
_STEADIER = {"qwen3.5": "--init-method-std 0.005", "gemma": "--init-method-std 0.1"}
_EXPERTS = f"{LLAMA} --disable-bias-linear --num-experts 4 --moe-ffn-hidden-size 256 {BALANCED}"
_TUNED = f"{_EXPERTS} --num-layers 2 --moe-layer-freq 2"  # with experts, and with a dense layer


def _family(name):
    widths = families.PUBLISHED_WIDTHS.get(name, "")
    if name == "gpt-oss":
        widths += (
            " --num-experts 32"  # as published: with four, the length of its routers' biases varies by 9%
        )
    return f"{families.GPTS[name]} {widths} {_STEADIER.get(name, '')} --num-layers 2"


# name: (family, flags)
MODELS = {
    "gpt": ("gpt", ""),
    "llama": ("gpt", LLAMA),
    "bert": ("bert", ""),
    "odd": ("gpt", "--seq-length 17"),
    "documents": ("gpt", "--reset-attention-mask --reset-position-ids"),
    "window": ("gpt", "--window-size 15,0"),
    "qwen3": (
        "gpt",
        # Two layers: over so few tokens, FP8's noise turns the gradients of deeper QK-norm gains too far.
        f"{LLAMA} --qk-layernorm --window-size 15,0 --window-attn-skip-freq 2 --seq-length-schedule 0:24 "
        "--num-layers 2",
    ),
    "experts": ("gpt", _EXPERTS),
    "long": ("gpt", "--seq-length 1024 --num-layers 1 --global-batch-size 4"),  # whose GEMMs are split at TP2
    "one-group": ("gpt", f"{LLAMA} --num-query-groups 1"),
    "many-passes": ("gpt", "--num-layers 1 --micro-batch-size 1 --global-batch-size 68 --train-iters 2"),
    **{name: ("gpt", _family(name)) for name in families.GPTS},
    "roberta": ("bert", f"{families.ROBERTA} --num-layers 2"),
    "muon": ("gpt", f"{_TUNED} {MUON} --lr 1e-3"),
    "dense-muon": ("gpt", f"{MUON} --lr 1e-3 --num-layers 2 --muon-nesterov"),
    # {folder} is that of the FP32 runs.
    "lora": ("gpt", f"{_TUNED} --load {{folder}}/lora-run"),
    "frozen": (
        "gpt",
        f"{_TUNED} --pretrained-checkpoint {{folder}}/frozen-base --freeze embedding linear_*.weight",
    ),
}
# The runs that leave those models' checkpoints. After one step, an adapter's B is no longer zero.
EARLIER_RUNS = {
    "lora": [
        f"{_TUNED} --train-iters 1 --save {{folder}}/lora-base",
        f"{_TUNED} --pretrained-checkpoint {{folder}}/lora-base --lora-rank 16 --save {{folder}}/lora-run "
        "--exit-interval 1",
    ],
    "frozen": [f"{_TUNED} --train-iters 1 --save {{folder}}/frozen-base"],
}
RECIPES = [f"--fp8-recipe {name}" for name in ("tensorwise", "delayed", "rowwise", "blockwise", "mxfp8")]
O1, O2, O3 = (f"--fp8-opt-level O{level}" for level in (1, 2, 3))
SAVED = "--fp8-saved-activations"
OUTLIERS = "--fp8-outlier-channels 24"
CP2 = "--context-parallel-size 2"
OVERLAP = "--overlap-grad-reduce --overlap-param-gather"
TE = "--transformer-impl transformer_engine"
# A group is a process, or a set of ranks, of its own: a capture that fails can spoil one. Its first cases matter most.
CASES = {
    "models": [(model, flags) for flags in (O3, "--bf16") for model in MODELS],
    "recipes": [
        *((model, f"{O1} {recipe}") for model in ("gpt", "odd", "experts") for recipe in RECIPES),
        ("gpt", f"{O2} --no-fused-casts --main-grads-dtype fp8 --recompute-granularity full"),
        ("gpt", f"{O2} --fp8-output-layer"),
        ("llama", f"{O3} --mlp-tiles 2 --loss-tiles 3"),
        ("gpt", f"{O2} --fp8-format none"),
        *(("llama", f"{O1} {SAVED} {recipe}") for recipe in RECIPES),
        ("gpt", f"{O3} --no-fp8-saved-activations"),
        *(("lora", f"{O2} {OUTLIERS} {recipe}") for recipe in RECIPES),
        ("gpt", f"{O3} {OUTLIERS} --output-logit-dtype fp32"),
    ],
    "graphs": [
        *((model, f"{O3} --cuda-graph-impl local") for model in ("gpt", "llama")),
        ("llama", f"{O2} --fp8-format none --cuda-graph-impl local"),
        ("llama", f"{O2} {OUTLIERS} --cuda-graph-impl local"),
    ],
    "transformer-engine": [
        ("gpt", f"{TE} {O2}"),
        ("llama", f"{TE} --bf16"),
        *(("llama", f"{TE} {O1} {recipe}") for recipe in (RECIPES[0], *RECIPES[3:])),
        ("bert", f"{TE} {O2}"),
    ],
    "pair": [
        *(("gpt", f"{TP2} {SP} {O2} {recipe}") for recipe in RECIPES),
        ("gpt", f"{TP2} {O1}"),
        ("llama", f"{TP2} {SP} {O1} {SAVED} --fp8-comm none"),
        # Not BERT, whose norms' gradients vary in length by 2.5% from seed to seed here, half of the limit.
        ("roberta", f"{TP2} {SP} {O2} --fp8-output-layer {RECIPES[2]}"),
        ("llama", f"{TP2} {SP} --bf16"),
        ("long", f"{TP2} {SP} {O3} --fp8-comm tp-gather"),
        ("gpt", f"{INTERLEAVED} {O1}"),
        ("gpt", f"{O3} {OVERLAP}"),
        ("many-passes", f"{O3} {OVERLAP}"),
        ("one-group", f"{TP2} {SP} {O3}"),
        ("llama", f"{TP2} {SP} {O3} {OUTLIERS}"),
        ("lora", f"{TP2} {SP} {O3} {OUTLIERS}"),
        ("frozen", f"{O3} --use-megatron-fsdp {EP2}"),
        ("muon", f"{O3} {EP2} {OVERLAP} --ddp-bucket-size 100000"),
        ("dense-muon", f"{TP2} {SP} --bf16 --muon-fp32-matmul-prec high"),
        ("llama", f"{PP2} {O3} --pipeline-model-parallel-layout Ettt|tL"),
        ("gpt", f"{O3} --use-megatron-fsdp"),
        ("llama", f"{O3} --use-megatron-fsdp {RECIPES[3]} --recompute-granularity full"),
        *(("experts", f"{EP2} {O3} {OVERLAP} {recipe}") for recipe in (RECIPES[0], RECIPES[3])),
        *((model, f"{CP2} {O3} {OVERLAP} --loss-tiles 2") for model in ("documents", "qwen3")),
        *((model, f"{TP2} {SP} {O3}") for model in (*families.GPTS, "roberta")),
        ("deepseek", f"{PP2} {O3} {RECIPES[3]}"),
        *(
            ("gpt", f"{TP2} {SP} {TE} {O2} {recipe} --micro-batch-size 4")
            for recipe in (RECIPES[0], *RECIPES[3:])
        ),
        ("gpt", f"{PP2} {O3} --cuda-graph-impl local"),
        ("gpt", f"{TP2} {SP} {O3} --cuda-graph-impl local"),
    ],
    "four": [
        *((model, f"{TP2} {SP} {PP2} {O3} --recompute-linear-inputs") for model in ("gpt", "llama", "bert")),
        ("experts", f"{TP2} {SP} {EP2} {O3}"),
        ("muon", f"{TP2} {SP} {O3} --use-megatron-fsdp"),
        ("llama", f"{O3} --use-megatron-fsdp --num-distributed-optimizer-instances 2"),
        ("qwen3", f"{TP2} {SP} {CP2} {O3} --recompute-activations"),
    ],
}
