"""Which of a trained model's parameters a run changes, and which adapters it adds."""

import math
import re
from dataclasses import dataclass

from megatron.trainer.config.flags import Freezable, flag, flag_name
from megatron.trainer.support.errors import UserError

ALL_LINEAR = "all-linear"


@dataclass
class TuningConfig(Freezable):
    """Fine-tuning.

    A run with these flags saves only what it trains, and refers to its base checkpoint for the rest.
    """

    lora_rank: int | None = flag(
        None, "train adapters of this rank, and freeze the model itself", at_least=1, below=4097
    )
    lora_alpha: float | None = flag(
        None, "an adapter's product is multiplied by this over the rank; the rank if left out", at_least=1e-6
    )
    lora_modules: tuple[str, ...] = flag(
        (), f"linears that get adapters, by PEFT's names, such as q_proj v_proj; {ALL_LINEAR} if left out"
    )
    lora_train_embeddings: bool = flag(
        False, "train the words' embedding and the output layer too, as added tokens need"
    )
    freeze: tuple[str, ...] = flag(
        (), "parameters that stay as they are, such as embedding or 'layers.[0-15]'"
    )
    imported_as: str | None = None  # the Hugging Face type whose names are meant, if the model fits it

    def __post_init__(self) -> None:
        self.lora_modules = _words(self.lora_modules)
        self.freeze = _words(self.freeze)
        if self.lora_rank is None:
            for name in ("lora_alpha", "lora_modules", "lora_train_embeddings"):
                if getattr(self, name):
                    raise UserError(f"{flag_name(name)} needs --lora-rank")
            return
        self.lora_alpha = self.lora_alpha or float(self.lora_rank)
        self.lora_modules = self.lora_modules or (ALL_LINEAR,)
        if not math.isfinite(self.lora_alpha):
            raise UserError(f"--lora-alpha {self.lora_alpha} is not a number; {self.lora_rank} would work")

    @property
    def freezing_flag(self) -> str | None:
        """None if the whole model is trained."""
        if self.lora_rank:
            return "--lora-rank"
        return "--freeze" if self.freeze else None

    @property
    def lora_scale(self) -> float:
        assert self.lora_alpha and self.lora_rank
        return self.lora_alpha / self.lora_rank


def _words(names: tuple[str, ...]) -> tuple[str, ...]:
    """Other tools take such a list with commas, and its order means nothing."""
    words = re.findall(r"(?:\[[^\]]*\]|[^\s,])+", " ".join(names))  # a bracket may hold commas
    return tuple(sorted({word.replace(" ", "") for word in words}))
