"""What a run's checkpoints take, on disk and in host memory. It needs no torch, so a launch can ask at once."""

import bisect
import math
from collections import Counter
from dataclasses import dataclass

from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.model.parameters import Parameter, Role, parameters
from megatron.trainer.model.update_rules import rule_of
from megatron.trainer.storage.schema import Layout
from megatron.trainer.tuning.table import Tuning


@dataclass(frozen=True)
class Checkpoints:
    """For a run from its first step, which no signal stops. All but the first are None if it has no length."""

    bytes_each: int  # the tensors, without the index and the tokenizer
    saved: int | None = None
    kept: int | None = None
    kept_bytes: int | None = None
    peak_bytes: int | None = None  # an old checkpoint is deleted only once the new one is whole


def run_steps(config: RunConfig) -> int | None:
    return None if config.training.skip_train else config.training.remaining(0, 0)[0] or None


def plan_checkpoints(config: RunConfig, vocab_size: int) -> Checkpoints | None:
    saving = config.checkpoint
    if config.training.skip_train or not (saving.save or saving.save_interval):
        return None
    each = sum(_stage_bytes(config, vocab_size))
    if (steps := run_steps(config)) is None:
        return Checkpoints(each)
    earlier = _periodic_saves(config, steps - 1)  # the last step is always saved
    kept = _left_after(config, earlier + 1, steps)
    being_written = 2 if saving.ckpt_format == "torch" else 1  # which is converted from a whole first copy
    peak = _left_after(config, earlier, steps) + being_written
    return Checkpoints(each, saved=earlier + 1, kept=kept, kept_bytes=kept * each, peak_bytes=peak * each)


def async_save_bytes(config: RunConfig, vocab_size: int, ranks_per_host: int) -> int:
    """The copies that the ranks of the fullest host hold while they write, if shards are even."""
    tp = config.parallel.tensor_model_parallel_size
    dp = config.shards
    writers = tp * config.owners(of_experts=False) if config.parallel.use_distributed_optimizer else tp
    hosts: Counter[int] = Counter()
    for stage, nbytes in enumerate(_stage_bytes(config, vocab_size)):
        for writer in range(writers):
            hosts[(stage * tp * dp + writer) // ranks_per_host] += nbytes
    return max(hosts.values()) // writers


def _stage_bytes(config: RunConfig, vocab_size: int) -> list[int]:
    """Masters, moments and amax histories. Each is saved once, however many ranks hold it."""
    model = config.model
    layout = Layout.of(config.parallel, model)
    rows = model.padded_vocab_size(vocab_size, layout.tensor)
    tuning = Tuning(model, config.tuning)
    totals = []
    for stage in range(layout.pipeline):
        chunks = layout.chunks(model.num_layers, stage)
        entries = [entry for layers in chunks for entry in parameters(model, rows, layers)]
        trained = (entry for entry in tuning.rewritten(entries) if not entry.is_frozen)
        totals.append(sum(_saved_bytes(entry, config) for entry in trained))
    return totals


def _saved_bytes(entry: Parameter, config: RunConfig) -> int:
    precision = config.precision
    is_compact = entry.role in (Role.LINEAR, Role.MATRIX) and precision.compact_state
    total = math.prod(entry.shape) * (2 if is_compact else 4)
    if entry.role != Role.BUFFER and not config.checkpoint.no_save_optim:
        total += sum(
            moment.nbytes(entry.shape) for moment in rule_of(entry, config.optimizer).form(is_compact)
        )
    is_delayed = precision.fp8_gemms and precision.scaling.delayed and entry.role == Role.LINEAR
    if (
        is_delayed
        and not entry.experts
        and entry.layer not in precision.plain_layers(config.model.num_layers)
    ):
        total += 2 * precision.fp8_amax_history_len * 4  # of its input and of its gradient
    return total


def _periodic_saves(config: RunConfig, steps: int, multiple_of: int = 1) -> int:
    """How many of the first `steps` end in a save, among those that `multiple_of` divides."""
    periods = [
        period for period in (config.checkpoint.save_interval, config.training.exit_interval) if period
    ]
    twice = steps // math.lcm(multiple_of, *periods) if len(periods) == 2 else 0
    return sum(steps // math.lcm(multiple_of, period) for period in periods) - twice


def _left_after(config: RunConfig, saves: int, steps: int) -> int:
    """Of the first `saves` of a run of `steps`: the newest few, and the milestones among the older ones."""
    keep = config.checkpoint.keep_last_checkpoints
    retain = config.checkpoint.save_retain_interval
    newest = min(saves, keep or (1 if retain else saves))
    if not retain:
        return newest
    last_older = bisect.bisect_left(range(steps), saves - newest, key=lambda n: _periodic_saves(config, n))
    return newest + _periodic_saves(config, last_older, retain)
