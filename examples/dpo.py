"""Direct preference optimization of an imported model, under any layout.

    python -m megatron.trainer.launch --nproc-per-node 8 examples/dpo.py \\
        --pretrained-checkpoint IMPORTED --reference MODEL --pairs FILE ...

FILE is JSON Lines with `prompt`, `chosen` and `rejected`, as texts or as lists of messages. A sample holds the two
sides of one pair as two documents. Each rank of the last pipeline stage holds a whole reference model.
"""

import itertools
import json
import operator
import sys
from dataclasses import dataclass
from typing import Any

import torch

from megatron.trainer import (
    Batch,
    Loss,
    Objective,
    Output,
    RunInfo,
    Splits,
    UserError,
    documents,
    flag,
    train,
)


@dataclass
class Flags:
    """DPO."""

    reference: str | None = flag(None, "the Hugging Face model that the run starts from, with its tokenizer")
    pairs: str | None = flag(None, "the pairs to train on")
    valid_pairs: str | None = flag(None, "pairs to validate on")
    beta: float = flag(0.1, "how strongly the model is held to the reference", at_least=0)

    def __post_init__(self) -> None:
        if self.reference is None or self.pairs is None:
            raise UserError("give --reference and --pairs")


def datasets(info: RunInfo) -> Splits:
    from transformers import (
        AutoTokenizer,  # not at the top: it may start CUDA before the trainer configures it
    )

    flags: Flags = info.flags
    tokenizer = AutoTokenizer.from_pretrained(flags.reference)
    info.require_same_vocabulary(tokenizer.get_vocab(), f"--reference {flags.reference}")
    return Splits(
        train=Pairs(flags.pairs, tokenizer, info.seq_length) if flags.pairs else None,
        valid=Pairs(flags.valid_pairs, tokenizer, info.seq_length) if flags.valid_pairs else None,
    )


class Pairs:
    def __init__(self, path: str, tokenizer: Any, seq_length: int) -> None:
        self.seq_length = seq_length
        self.pairs = []
        with open(path, encoding="utf-8-sig") as file:
            lines = {number: line for number, line in enumerate(file, 1) if line.strip()}
        for number, line in lines.items():
            try:
                self.pairs.append(
                    [encode(json.loads(line), side, tokenizer) for side in ("chosen", "rejected")]
                )
            except Exception as error:
                raise UserError(f"line {number} of {path} is no pair: {error!r}") from None
        longest = max((sum(len(ids) - 1 for ids, _ in pair) for pair in self.pairs), default=0)
        if longest > seq_length:
            raise UserError(f"the longest pair of {path} needs --seq-length {longest}")

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> Batch:
        names = ("tokens", "labels", "loss_mask", "padding_mask", "ends", "sign")
        sample = {name: torch.zeros(self.seq_length, dtype=torch.int64) for name in names}
        start = 0
        for sign, (ids, prompt_length) in zip((1, -1), self.pairs[index], strict=True):
            end = start + len(ids) - 1
            sample["tokens"][start:end] = torch.tensor(ids[:-1])
            sample["labels"][start:end] = torch.tensor(ids[1:])
            sample["loss_mask"][start + prompt_length - 1 : end] = 1
            sample["padding_mask"][start:end] = 1
            sample["ends"][end - 1] = 1
            sample["sign"][start:end] = sign
            start = end
        return sample


def encode(record: dict[str, Any], side: str, tokenizer: Any) -> tuple[list[int], int]:
    """The ids of the prompt with one side's answer, and how many of them are the prompt's."""
    prompt, answer = record.get("prompt"), record[side]
    if others := record.keys() & {"system", "tools", "history", "conversations", "chat_template_kwargs"}:
        raise ValueError(f"this example does not read {min(others)}; put it into the prompt's messages")
    if isinstance(prompt, str) and isinstance(answer, str):
        prompt_ids = tokenizer.encode(prompt)
        ids = [*tokenizer.encode(prompt + answer), tokenizer.eos_token_id]
    elif isinstance(answer, list):
        if not isinstance(prompt, list):
            prompt = record["chosen"][:-1] or [{"role": "user", "content": record["prompt"]}]
        if answer[:-1] not in ([], prompt) or answer[-1]["role"] != "assistant":
            raise ValueError(f"{side} must be one message of the assistant's, alone or after the prompt's")
        prompt_ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
        ids = tokenizer.apply_chat_template(prompt + answer[-1:], return_dict=False)
    else:
        raise ValueError(
            "give prompt, chosen and rejected as three texts, or the last two as lists of messages"
        )
    shared = itertools.takewhile(bool, map(operator.eq, prompt_ids, ids))  # a token may span the two
    return ids, max(sum(shared), 1)


class DPO(Objective):
    metric_names = ("accuracy", "margin")

    def setup(self, info: RunInfo) -> None:
        from transformers import AutoModelForCausalLM

        self.beta = info.flags.beta
        reference = AutoModelForCausalLM.from_pretrained(info.flags.reference, torch_dtype=info.dtype)
        self.reference = reference.to(info.device).eval()

    def prepare(self, batch: Batch) -> Batch:
        log_probs = torch.zeros_like(batch["loss_mask"])
        for document in documents(batch):
            if batch["padding_mask"][document].any():
                logits = self.reference(batch["tokens"][document][None], use_cache=False).logits[0].float()
                labels = batch["labels"][document]
                log_probs[document] = -torch.nn.functional.cross_entropy(logits, labels, reduction="none")
        return {"reference_log_probs": log_probs}

    def loss(self, batch: Batch, output: Output) -> Loss:
        log_ratios = (output.log_probs - batch["reference_log_probs"]) * batch["loss_mask"]
        # The chosen answer's reward less the other's.
        margin = self.beta * (log_ratios * batch["sign"]).sum(1)
        return Loss(
            -torch.nn.functional.logsigmoid(margin), metrics={"accuracy": margin > 0, "margin": margin}
        )


if __name__ == "__main__":
    own = ["--reset-attention-mask", "--attention-dropout", "0", "--hidden-dropout", "0"]
    train(DPO(), datasets=datasets, flags=Flags, argv=[*own, *sys.argv[1:]])
