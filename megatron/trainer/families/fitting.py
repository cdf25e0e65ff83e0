"""Which family computes a model. One does if reading the config that it writes gives the same model.

That makes an allow-list: a field of `ModelConfig` that a family does not know comes back at its default, so a model
that sets it is refused. Only the fields named here may differ.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from megatron.trainer.config.flags import flag_name, spelling
from megatron.trainer.config.model import ModelConfig
from megatron.trainer.families import FAMILIES
from megatron.trainer.families.configs import config_from_model, settings_from_config
from megatron.trainer.families.family import Family, Settings
from megatron.trainer.storage.manifest import typed
from megatron.trainer.support.errors import UserError
from megatron.trainer.support.messages import WarningText

_MAY_DIFFER = (
    # Only training uses these.
    "seq_length",
    "attention_dropout",
    "hidden_dropout",
    "init_method_std",
    "make_vocab_size_divisible_by",
    "group_query_attention",  # which only permits --num-query-groups
    "apply_layernorm_1p",  # an export adds or takes the 1
)
# Where only the family has these, an export writes zeros.
_CAN_BE_ZEROS = (
    "add_bias_linear",
    "add_qkv_bias",
    "add_proj_bias",
    "num_token_types",
    "moe_router_enable_expert_bias",
    "moe_shared_expert_intermediate_size",
)


class Misfit(NamedTuple):
    model_type: str
    needs: list[str]  # the flags with which the model would be of that family
    is_complete: bool  # or there may be more

    def __str__(self) -> str:
        return f"{self.model_type} {self.demands}"

    @property
    def demands(self) -> str:
        """As in "needs --swiglu and cannot have --num-experts"."""
        missing = [need for need in self.needs if not need.startswith("no ")]
        unwanted = [need.removeprefix("no ") for need in self.needs if need.startswith("no ")]
        clauses = {"needs": missing, "cannot have": unwanted}
        return " and ".join(f"{verb} {', '.join(flags)}" for verb, flags in clauses.items() if flags)


def family_for(model: ModelConfig, imported_as: str | None, notify: Callable[[str], None]) -> Family:
    """The family that the model came in as, or else the first that computes exactly what it does."""
    family = fitting_family(model, imported_as)
    if family is None:
        reasons = "; ".join(str(misfit_of(each, model)) for each in _of_its_kind(model))
        raise UserError(f"no Hugging Face architecture that can be exported fits this model: {reasons}")
    if imported_as in FAMILIES and imported_as != family.model_type:
        notify(
            f"the model is exported as {family.model_type}, since {misfit_of(FAMILIES[imported_as], model)}"
        )
    return family


def fitting_family(model: ModelConfig, imported_as: str | None) -> Family | None:
    """The same, or None if there is none."""
    candidates = sorted(_of_its_kind(model), key=lambda family: family.model_type != imported_as)
    return next((family for family in candidates if misfit_of(family, model) is None), None)


def export_warning(model: ModelConfig) -> str | None:
    """For the start of a run, while its flags can still be changed."""
    misfits = []
    for family in _of_its_kind(model):
        if (misfit := misfit_of(family, model)) is None:
            return None
        misfits.append(misfit)
    nearest = min(misfits, key=lambda misfit: (not misfit.is_complete, len(misfit.needs)))
    return WarningText(
        "export and generate will refuse this model, which no Hugging Face architecture here computes; "
        f"the nearest, {nearest.model_type}, {nearest.demands}"
    )


def misfit_of(family: Family, model: ModelConfig) -> Misfit | None:
    """None if the family computes the model."""
    if needs := family.unmet_needs(model):
        return Misfit(family.model_type, needs, is_complete=False)
    try:
        theirs = read_back(family, model)
    except UserError as error:
        return Misfit(family.model_type, [f"other settings ({error})"], is_complete=False)
    needs = [_flag_that_gives(theirs, name) for name in differences(model, theirs)]
    return Misfit(family.model_type, needs, is_complete=True) if needs else None


def read_back(family: Family, model: ModelConfig) -> ModelConfig:
    """The model that an export as this family would be."""
    config = config_from_model(family, model, vocab_size=1)
    return typed(type(model), settings_from_config(config, "its config", model.bert_binary_head))


def differences(model: ModelConfig, theirs: ModelConfig) -> list[str]:
    """The fields by which `theirs` would compute something else, given an export of the weights of `model`."""
    wanted = _computation(model)
    found = _computation(theirs)
    # A field is in effect on only one side because of another field, which is then named in its place.
    shared = [name for name in wanted if name in found and name not in _MAY_DIFFER]
    differing = [name for name in shared if wanted[name] != found[name]]
    return [name for name in differing if name not in _CAN_BE_ZEROS or wanted[name]]


def _of_its_kind(model: ModelConfig) -> list[Family]:
    return [family for family in FAMILIES.values() if family.kind == model.family]


def _computation(model: ModelConfig) -> Settings:
    """The fields in effect, with each value that changes nothing put as its default."""
    settings: Settings = dict(model.in_effect())
    left, right = model.window if model.window and any(model.windowed_layers) else (-1, -1)
    if model.family == "gpt":  # which sees nothing to its right anyway
        right = -1
    settings["window_size"] = (left, right)
    if (left, right) == (-1, -1):
        del settings["window_attn_skip_freq"]
    if not model.num_experts:
        return settings
    if model.moe_router_group_topk in (None, model.moe_router_num_groups):
        settings |= {"moe_router_group_topk": None, "moe_router_num_groups": None}
    if model.moe_router_score_function != "softmax":
        del settings["moe_router_pre_softmax"]
    if model.moe_router_topk_scaling_factor == 1:
        settings["moe_router_topk_scaling_factor"] = None
    if not model.moe_shared_expert_intermediate_size:
        del settings["moe_shared_expert_gate"]
    return settings


def _flag_that_gives(model: ModelConfig, name: str) -> str:
    """As in "--swiglu", "no --swiglu" or "--normalization RMSNorm"."""
    field = next(field for field in dataclasses.fields(model) if field.name == name)
    value = getattr(model, name)
    if isinstance(value, bool):
        return f"no {spelling(field)}" if value == field.default else spelling(field)
    if value is None or value == field.default == 0:
        return f"no {flag_name(name)}"
    return f"{flag_name(name)} {value:g}" if isinstance(value, float) else f"{flag_name(name)} {value}"
