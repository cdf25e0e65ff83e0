"""CPU versions of torch's CUDA operators, where torch has none or one that differs. See native/operators.cpp."""

import torch

from simulated_gpu import native

_library = torch.library.Library("simulated", "DEF")


def computes(operator):
    """The function takes the operator's arguments by name, and returns its new tensors in their order.

    None leaves one unwritten. The `out` of an operator counts as a new tensor.
    """
    schema = operator._schema
    name = schema.name.removeprefix("aten::") + (f".{schema.overload_name}" if schema.overload_name else "")
    defaults = {argument.name: argument.default_value for argument in schema.arguments}
    arguments = str(schema).partition("(")[2].rpartition(") ->")[0].replace("(a!)", "")

    def register(function):
        def by_name(*args, **kwargs):
            return list(function(**(defaults | dict(zip(defaults, args, strict=False)) | kwargs)))

        _library.define(f"{name}({arguments}) -> Tensor?[]")
        _library.impl(name, by_name, "CompositeExplicitAutograd")
        return function

    return register


def seed():
    """Of the running operator. It follows from the state of the GPU's generator."""
    return native.operators().simulated_seed() >> 2


def kept_by_dropout(shape, rate, seed):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed), device="cpu") >= rate
