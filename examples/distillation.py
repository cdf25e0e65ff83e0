"""Distils a Hugging Face model into a GPT, on the token files that the flags name and under any layout.

    python -m megatron.trainer.launch --nproc-per-node 8 examples/distillation.py \\
        --teacher MODEL ...the flags of pretrain_gpt.py

The loss of a token is a mix of its cross-entropy and of the KL divergence from the teacher's predictions. The student
and the teacher need the same tokenizer. Each rank of the last pipeline stage holds a whole teacher.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from megatron.trainer import Batch, Loss, Objective, Output, RunInfo, UserError, documents, flag, train


@dataclass
class Flags:
    """Distillation."""

    teacher: str | None = flag(None, "the teacher's folder, or its name on the Hugging Face Hub")
    temperature: float = flag(
        1.0, "divides both models' logits; above 1, unlikely tokens count more", at_least=1e-3
    )
    kl_weight: float = flag(0.5, "the KL divergence's share of the loss, from 0 to 1", at_least=0)

    def __post_init__(self) -> None:
        if self.teacher is None:
            raise UserError("give --teacher, the model to learn from")
        if self.kl_weight > 1:
            raise UserError(f"--kl-weight {self.kl_weight} is a share; give one from 0 to 1")


class Distillation(Objective):
    token_value_names = ("kl", "agreement")
    metric_names = ("kl", "cross_entropy", "agreement")

    def setup(self, info: RunInfo) -> None:
        # Not at the top: it may start CUDA, which the trainer must configure first.
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.flags: Flags = info.flags
        name = self.flags.teacher
        if info.tokenizer.pieces():  # NullTokenizer has none to compare
            info.require_same_vocabulary(AutoTokenizer.from_pretrained(name).get_vocab(), f"--teacher {name}")
        self.teacher = (
            AutoModelForCausalLM.from_pretrained(name, torch_dtype=info.dtype).to(info.device).eval()
        )
        # Either model may have spare rows beyond the tokenizer's ids. The divergence is over those that both have.
        self.shared_ids = min(info.vocab_size, self.teacher.get_input_embeddings().num_embeddings)
        if self.shared_ids < info.tokenizer.vocab_size:
            raise UserError(
                f"--teacher {name} has {self.shared_ids} ids, and the tokenizer {info.tokenizer.vocab_size}"
            )

    def prepare(self, batch: Batch) -> Batch:
        """The teacher reads each document by itself, as the student does."""
        tokens, positions = batch["tokens"], batch["position_ids"]
        logits = tokens.new_empty(*tokens.shape, self.shared_ids, dtype=self.teacher.dtype)
        for document in documents(batch):
            ids = tokens[document][None]
            output = self.teacher(
                input_ids=ids,
                position_ids=positions[document][None],
                # Without a mask, transformers may find documents by the positions.
                attention_mask=torch.ones_like(ids),
                use_cache=False,
            )
            logits[document] = output.logits[0, :, : self.shared_ids]
        return {"teacher_logits": logits}

    def token_values(self, batch: Batch, logits: Tensor) -> dict[str, Tensor]:
        """The trainer has cut `teacher_logits` to the same tokens as `logits`."""
        temperature = self.flags.temperature
        student = (logits[..., : self.shared_ids] / temperature).log_softmax(-1)
        teacher = (batch["teacher_logits"].float() / temperature).log_softmax(-1)
        return {
            "kl": (teacher.exp() * (teacher - student)).sum(-1),
            "agreement": student.argmax(-1) == teacher.argmax(-1),
        }

    def loss(self, batch: Batch, output: Output) -> Loss:
        flags = self.flags
        kl = output.token_values["kl"]
        # The temperature's square keeps the gradient's size as the temperature changes.
        soft_loss = kl * flags.temperature**2
        return Loss(
            flags.kl_weight * soft_loss + (1 - flags.kl_weight) * output.cross_entropy,
            metrics={
                "kl": kl,
                "cross_entropy": output.cross_entropy,
                "agreement": output.token_values["agreement"],
            },
        )


if __name__ == "__main__":
    train(Distillation(), flags=Flags)
