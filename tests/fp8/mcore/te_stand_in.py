"""CPU stand-ins for Transformer Engine's two linear layers, beneath Megatron Core's real wrappers.

They keep the habits of version 2.11 that the wiring has to cope with: parameters on the meta device get no
parallel attributes, a parameter of another type than the input is refused, and a weight's cast is renewed only
when `is_first_microbatch` says so. They do nothing in FP8.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

import torch
from torch import nn
from torch.nn import functional


class Linear(nn.Module):
    def __init__(
        self,
        in_features,
        out_features,
        *,
        sequence_parallel,
        fuse_wgrad_accumulation,
        tp_size,
        bias,
        return_bias,
        parallel_mode,
        params_dtype,
        device,
        **unused,
    ):
        super().__init__()
        assert device == "meta" and not fuse_wgrad_accumulation
        self.is_column, self.return_bias, self.use_bias = parallel_mode == "column", return_bias, bias
        self.sequence_parallel, self.cast = sequence_parallel, None
        shape = [out_features, in_features]
        shape[not self.is_column] //= tp_size
        self.weight = nn.Parameter(torch.empty(shape, dtype=params_dtype, device=device))
        empty = torch.empty(shape[0] * bias, dtype=params_dtype, device=device)
        self.bias = nn.Parameter(empty) if bias else empty

    def forward(self, x, is_first_microbatch=None):
        from megatron.core import tensor_parallel as tp

        assert all(param.dtype == x.dtype for param in self.parameters())
        if not self.config.fp8 or is_first_microbatch is not False:
            self.cast = self.weight.detach().clone()
        weight = self.cast + (self.weight - self.weight.detach())
        if self.is_column:
            split = self.sequence_parallel
            x = (
                tp.gather_from_sequence_parallel_region if split else tp.copy_to_tensor_model_parallel_region
            )(x)
        y = functional.linear(x.float(), weight.float()).to(x.dtype)
        if not self.is_column and self.sequence_parallel:
            y = tp.reduce_scatter_to_sequence_parallel_region(y)
        elif not self.is_column:
            y = tp.reduce_from_tensor_model_parallel_region(y)
        if self.return_bias:
            return y, self.bias
        return y + self.bias if self.use_bias else y


class LayerNormLinear(Linear):
    def __init__(self, in_features, out_features, *, eps, normalization, **arguments):
        super().__init__(in_features, out_features, **arguments)
        self.eps = eps
        self.layer_norm_weight = nn.Parameter(self.weight.new_empty(in_features))
        self.layer_norm_bias = None
        if normalization == "LayerNorm":
            self.layer_norm_bias = nn.Parameter(self.weight.new_empty(in_features))

    def forward(self, x, is_first_microbatch=None):
        gain = self.layer_norm_weight
        if self.layer_norm_bias is None:
            x = functional.rms_norm(x, gain.shape, gain, self.eps)
        else:
            x = functional.layer_norm(x, gain.shape, gain, self.layer_norm_bias, self.eps)
        return super().forward(x, is_first_microbatch)


class _EverythingElse:
    """Imports a mock for each of the package's modules, many of which the wrappers import and never call here."""

    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self, is_package=True) if name.split(".")[0] == "transformer_engine" else None

    def create_module(self, spec):
        return MagicMock(__version__="2.11.0", __path__=[])

    def exec_module(self, module):
        pass


def install():
    """For the rest of this process, which must be a rank of its own."""
    from megatron.core.extensions import transformer_engine as wrappers

    from megatron.trainer.engine import te_layers

    sys.meta_path.insert(0, _EverythingElse())
    layers = importlib.import_module("transformer_engine.pytorch")
    layers.Linear, layers.LayerNormLinear = Linear, LayerNormLinear
    layers.RMSNorm = nn.RMSNorm  # never built, but later wrappers derive from it
    importlib.reload(wrappers)
    wrappers._te_autocast_depth = lambda: 0  # later versions ask at the end; no FP8 context is ever open here
    te_layers._check_device = lambda config, device: None
