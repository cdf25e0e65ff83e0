"""Tiny trained models to start from."""

import torch
import transformers

from tests.support.chats import chat_tokenizer
from tests.trainer.checkpoint.helpers import command
from tests.trainer.checkpoint.test_huggingface import GPT2, WIDE, random_model
from tests.trainer.families.tiny import TINY_MODELS

RUN = (
    "--mock-data --seq-length 32 --micro-batch-size 2 --global-batch-size 8 --train-iters 4 --lr 1e-2 "
    "--lr-decay-style constant --attention-dropout 0 --hidden-dropout 0 --num-workers 0"
)
O2, O3 = "--fp8-opt-level O2", "--fp8-opt-level O3"
FSDP = "--use-megatron-fsdp"
GROUPS = {**WIDE, "num_key_value_heads": 2}
MODELS = {
    "llama": ("LlamaForCausalLM", GROUPS),
    "gpt2": ("GPT2LMHeadModel", GPT2),
    "mixtral": ("MixtralForCausalLM", {**GROUPS, "num_local_experts": 4}),
    **{name: (f"{tiny.architecture}ForCausalLM", tiny.config) for name, tiny in TINY_MODELS.items()},
    "bert": ("BertForPreTraining", WIDE),
}
TOKENS = torch.randint(400, (2, 32), generator=torch.Generator().manual_seed(0))


def import_tiny(name, folder):
    architecture, settings = MODELS[name]
    random_model(folder / "hf", architecture, settings | {"vocab_size": 400})
    if name != "bert":
        chat_tokenizer(folder / "hf")
    command(f"import --hf-model {folder}/hf --save-dir {folder}/base")
    return folder


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).eval()


def exported(source, target, flags=""):
    command(f"export --load-dir {source} --save-dir {target} {flags}")
    return target


def relative_error(actual, exact):
    return ((actual - exact).norm() / exact.norm()).item()
