"""Chooses each linear's outlier channels, from one forward pass of the model on random tokens.

Outliers lie in the weights, so random tokens find them as well as text does. The pass runs in FP32 and rounds nothing
on its links, so that layouts differ by a millionth and choose alike. Its weights are held in FP8, to fit where the run
does.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from fp8.outliers import column_energies, input_magnitudes, strongest_channels
from fp8.scaling import DEFAULT_RECIPE
from megatron.trainer.cluster.ranks import Rank, from_every_rank
from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.config.tuning import TuningConfig
from megatron.trainer.engine.stepping import Engine
from megatron.trainer.interface.objective import Batch
from megatron.trainer.model.parameters import Role, parameters
from megatron.trainer.state.held_weight import HeldWeight
from megatron.trainer.state.model_state import ModelState, named_modules

Channels = dict[str, list[int]]  # by a linear's module. A layer's experts share theirs

_TOKENS = 768  # which the usual TP and CP sizes divide. With 256, GPT-2's choice is a third worse
_WATCHING = {
    **dataclasses.asdict(TuningConfig(freeze=("*",))),
    "fp8_opt_level": None,
    "bf16": False,
    "fp8_format": "none",
    "fp8_recipe": DEFAULT_RECIPE,
    "fp8_param_gather": True,
    "output_logit_dtype": None,
    "first_last_layers_bf16": False,
    "micro_batch_size": 1,
    "mlp_tiles": 1,
    "loss_tiles": 1,
    "cuda_graph_impl": "none",
    "recompute_granularity": None,
    "recompute_per_stage": (),
}


def choose_outliers(
    config: RunConfig, rank: Rank, vocab_size: int, load: Callable[[ModelState], None] | None
) -> Channels:
    """Every rank calls it, and gets all stages'. `load` writes the weights; without it they are those of `--seed`."""
    plain = dataclasses.replace(rank, links=rank.links.without_fp8())
    watching = config.with_fields(**_WATCHING, seq_length=_length(config))
    engine = Engine(watching, plain, vocab_size, draw_weights=load is None)
    if load is not None:
        load(engine.state)
    modules = dict(named_modules(engine.chunks))
    sums: dict[str, Tensor] = {}
    for state in engine.state.frozen:
        if state.entry.role == Role.LINEAR:
            modules[state.entry.module].register_forward_pre_hook(functools.partial(_watch, sums, state))
    is_interleaved = config.parallel.virtual_stages(config.model.num_layers)
    engine.evaluate(
        [[_batch(watching, vocab_size, rank.device)] * (rank.links.pp.size if is_interleaved else 1)]
    )
    engine.finish()

    count = config.precision.outlier_channels
    own = {}
    for name, parts in sums.items():
        magnitudes, energies = plain.links.stage.all_reduce_exact(parts)
        own[name] = strongest_channels(magnitudes, energies, count)
    return {name: channels for stage in from_every_rank(own) for name, channels in stage.items()}


def evenly_spread(config: RunConfig) -> Channels:
    """As many as a run would choose, for counting its costs."""
    linears = (entry for entry in parameters(config.model, vocab_rows=1) if entry.role == Role.LINEAR)
    spread = {}
    for entry in linears:
        width = entry.shape[1]
        count = min(config.precision.outlier_channels, width)
        spread[entry.module] = [number * width // count for number in range(count)]
    return spread


def _watch(sums: dict[str, Tensor], state: HeldWeight, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """Adds this rank's part of the whole linear's magnitudes and energies."""
    param = state.param
    weight = param.data if param.quantized is None else param.quantized.dequantize()
    own = torch.stack([input_magnitudes(inputs[0]), column_energies(weight)])
    total = sums.setdefault(state.entry.module, own.new_zeros(2, state.entry.shape[1]))
    total.narrow(1, state.placement.col_offset, own.shape[1]).add_(own)


def _length(config: RunConfig) -> int:
    parallel = config.parallel
    unit = parallel.tensor_model_parallel_size * parallel.context_parallel_size
    return min(math.ceil(_TOKENS / unit) * unit, config.model.seq_length)


def _batch(config: RunConfig, vocab_size: int, device: torch.device) -> Batch:
    length = config.model.seq_length
    tokens = torch.from_numpy(np.random.default_rng(0).integers(vocab_size, size=(1, length)))
    batch = {"tokens": tokens, "labels": tokens, "loss_mask": torch.ones(1, length)}
    if config.model.family == "gpt":
        batch["position_ids"] = torch.arange(length)[None]
    else:
        batch["types"] = torch.zeros_like(tokens)
        batch["is_random"] = tokens.new_zeros(1)
    return {name: x.to(device) for name, x in batch.items()}
