"""FP8 weights on the wire under PyTorch's FSDP2."""

from collections import defaultdict
from typing import TypeVar

from torch import nn

from fp8.linear import Linear
from fp8.shards import GatheredInFP8, is_sharded

Model = TypeVar("Model", bound=nn.Module)


def gather_in_fp8(model: Model) -> Model:
    """Has `fully_shard` gather the weights of the model's `fp8.Linear` layers in FP8, and returns the model.

    Call it after `fp8.convert`, and before `fully_shard` and the optimizer: those weights become new parameters.
    """
    holders = defaultdict(list)
    for module in model.modules():
        for name, param in module.named_parameters(recurse=False):
            holders[param].append((module, name))
    chosen = [
        param
        for param, places in holders.items()
        if all(isinstance(module, Linear) and name == "weight" for module, name in places)
    ]
    if not chosen:
        raise ValueError("the model has no fp8.Linear; call fp8.convert first")
    if any(map(is_sharded, chosen)):
        raise ValueError("the model is sharded already; call fp8.fsdp.gather_in_fp8 before fully_shard")
    for param in chosen:
        # When fully_shard moves a tensor subclass to the GPU, it makes a frozen one trainable.
        if isinstance(param, GatheredInFP8) or (param.is_cpu and not param.requires_grad):
            continue
        weight = nn.Parameter(GatheredInFP8(param.detach()), param.requires_grad)
        for module, name in holders[param]:
            setattr(module, name, weight)
    return model
