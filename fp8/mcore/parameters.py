"""Finds the parameters of Megatron model chunks, with their place in the whole model and their storage."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import nn

from fp8.comm import Link
from fp8.formats import E4M3
from fp8.matmuls import FP8Matmuls
from fp8.mcore.linear import ParallelLinear
from fp8.optim import Placement
from fp8.optim.parameter_state import Storage
from fp8.recipes import Recipe

EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
# Transformer Engine keeps a norm inside the linear that follows it. State has one name whichever layers run.
_FUSED_NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}


@dataclass(frozen=True)
class StatePrecision:
    """How training state is held. Level O2 is `compact` with BF16 gradients; O3 adds `fp8_weights`.

    `compact` gives matrices FP16 masters and three-byte moments. `fp8_weights` holds the layers' weights in
    FP8, in that recipe's blocks, except in `plain_layers`. Vectors keep FP32 state, and only the layers'
    weights take FP8 gradients.
    """

    grad: torch.dtype = torch.float32
    compact: bool = False
    fp8_weights: Recipe | None = None
    plain_layers: frozenset[int] = frozenset()

    def __post_init__(self) -> None:
        if self.fp8_weights is not None and self.fp8_weights.name == "rowwise":
            raise ValueError(
                "a weight held with a scale per row cannot be transposed exactly; use another recipe"
            )

    def storage(self, name: str, module: nn.Module, param: nn.Parameter) -> Storage:
        if param.dim() == 1:
            return Storage(param.dtype)
        master = torch.float16 if self.compact else torch.float32
        layer = re.search(r"\.layers\.(\d+)", name)
        if layer is None or not isinstance(module, ParallelLinear):
            return Storage(
                param.dtype, torch.bfloat16 if self.grad == E4M3.dtype else self.grad, master, self.compact
            )
        if self.fp8_weights is not None and int(layer[1]) not in self.plain_layers:
            return Storage(E4M3.dtype, self.grad, master, self.compact, self.fp8_weights.weight_block)
        # These layers cast their weight for each GEMM anyway, so a 16-bit master can be the weight itself.
        return Storage(master if self.compact else param.dtype, self.grad, master, self.compact)


def named_modules(chunks: Sequence[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """Each module by its name in the whole model, where layers are numbered across all stages."""
    for chunk in chunks:
        number = 0
        for name, module in chunk.named_modules():
            if isinstance(module, TransformerLayer):
                number = module.layer_number - 1
            yield re.sub(r"\.layers\.\d+", f".layers.{number}", name), module


def fp8_matmuls(chunks: Sequence[nn.Module]) -> dict[str, FP8Matmuls]:
    found = ((name, getattr(module, "matmuls", None)) for name, module in named_modules(chunks))
    return {name: matmuls for name, matmuls in found if isinstance(matmuls, FP8Matmuls)}


def place(name: str, param: nn.Parameter, tensor_parallel: Link, tied: bool) -> Placement:
    shape = list(param.shape)
    duplicate = tied and name == HEAD
    name = EMBEDDING if duplicate else name
    for fused, apart in _FUSED_NORMS.items():
        name = name.replace(fused, apart)
    if not getattr(param, "tensor_model_parallel", False):
        return Placement(name, tuple(shape))
    dim, stride = param.partition_dim, param.partition_stride  # type: ignore[attr-defined]
    shape[dim] *= tensor_parallel.size
    return Placement(name, tuple(shape), dim, tensor_parallel.size, tensor_parallel.rank, stride, duplicate)
