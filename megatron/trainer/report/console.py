"""What the user sees: what really runs, the progress, and a summary."""

import math
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fp8.comm import Traffic
from megatron.trainer.cluster.ranks import Rank
from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.report.banner import describe_run
from megatron.trainer.report.metrics import Row
from megatron.trainer.support.messages import notify
from megatron.trainer.support.notices import say
from megatron.trainer.support.units import format_bytes, format_count, format_duration


class _Timing(NamedTuple):
    samples: int
    seconds: float
    mfu: float
    tflops_per_rank: float


class Console:
    """Prints on the first rank alone."""

    def __init__(self, config: RunConfig, rank: Rank) -> None:
        self._config = config
        self._rank = rank
        self._recent: deque[_Timing] = deque(maxlen=50)  # of the last steps
        self._first: Row | None = None
        self.last_row: Row | None = None
        self._samples = 0
        self._seconds = 0.0

    def say(self, text: str) -> None:
        if self._rank.is_first:
            say(text)

    def notify(self, text: str) -> None:
        if self._rank.is_first:
            notify(text)

    def banner(self, vocab_size: int, data: Sequence[str] = ()) -> None:
        self.say(describe_run(self._config, self._rank, vocab_size=vocab_size, data=data))

    def step(
        self, row: Row, samples: int, steps_left: int, samples_left: int, shown: Sequence[str] = ()
    ) -> None:
        """`shown` names the metrics that the objective and the callbacks may have added."""
        timing = _Timing(samples, row["step_seconds"], row.get("mfu", 0), row.get("tflops_per_rank", 0))
        self._recent.append(timing)
        self._samples += samples
        self._seconds += row["step_seconds"]
        self.last_row = row
        is_first = self._first is None
        is_due = row["iteration"] % self._config.logging.log_interval == 0
        if is_first or is_due or not steps_left or row["skipped"]:
            self.say(self._progress_line(row, steps_left, samples_left, shown))
        if is_first:
            self._first = row
            self._recent.clear()  # the first step also pays for warming up
        if stats := row.get("fp8_stats"):
            self._say_statistics(stats)

    def evaluation(self, row: Row, split: str, has_perplexity: bool, shown: Sequence[str]) -> None:
        if f"{split}_loss" not in row:
            return

        def parts(loss: float) -> list[str]:
            words = [f"step {row['iteration']}", f"{split} loss {loss:.4f}"]
            if has_perplexity:
                words.append(f"perplexity {math.exp(min(loss, 80)):.4g}")
            return words

        added = [_named(name, row[f"{split}_{name}"]) for name in shown if f"{split}_{name}" in row]
        self.say(" | ".join(parts(row[f"{split}_loss"]) + added))
        for dataset, loss in row.get(f"{split}_loss_by_dataset", {}).items():
            self.say(" | ".join([*parts(loss), dataset]))

    def added_metrics(self, iteration: int, metrics: Mapping[str, float]) -> None:
        self.say(" | ".join([f"step {iteration}", *(_named(name, value) for name, value in metrics.items())]))

    def summary(self, totals: Mapping[tuple[str, str], Traffic]) -> None:
        first = self._first
        last = self.last_row
        if first is None or last is None:
            return
        tokens = self._samples * self._config.model.seq_length
        self.say(
            f"\ntrained steps {first['iteration']} to {last['iteration']} in {format_duration(self._seconds)}: "
            f"loss {first['lm_loss']:.4f} -> {last['lm_loss']:.4f}, {tokens / self._seconds:,.0f} tokens/s\n"
            f"per rank: peak memory {format_bytes(last['peak_memory_bytes'])}; "
            f"state {last['state_bytes_per_param']:.2f} bytes per parameter, "
            f"and {last['weight_cache_bytes_per_param']:.2f} of cached FP8 weights"
        )
        if not totals:
            self.say("nothing was sent: the run had one rank")
            return
        self.say(
            f"{'link':<6}{'operation':<16}{'calls':>10}{'bytes sent':>12}{'between hosts':>15}{'wait/rank':>11}"
        )
        for (link, operation), traffic in totals.items():
            self.say(
                f"{link:<6}{operation:<16}{traffic.calls:>10}{format_bytes(traffic.bytes):>12}"
                f"{format_bytes(traffic.bytes_between_hosts):>15}{traffic.seconds:>10.1f}s"
            )

    def _progress_line(self, row: Row, steps_left: int, samples_left: int, shown: Sequence[str]) -> str:
        parts = [f"step {row['iteration']}/{row['iteration'] + steps_left}", f"loss {row['lm_loss']:.4f}"]
        parts += [_named(name, row[name]) for name in shown if name in row]
        if not math.isfinite(row["grad_norm"]):
            parts.append("skipped: the gradient is not finite")
        elif row["skipped"]:
            parts.append(f"grad norm {row['grad_norm']:.3f}, skipped as a spike")
        else:
            parts.append(f"grad norm {row['grad_norm']:.3f}")
        if "params_norm" in row:
            parts.append(f"params norm {row['params_norm']:.3f}")
        if "expert_load_max" in row:
            parts.append(f"expert load {row['expert_load_min']:.2f} to {row['expert_load_max']:.2f}")
        parts.append(f"lr {row['lr']:.2e}")
        parts.append(f"{format_count(row['consumed_tokens'])} tokens")
        parts += self._pace(row, samples_left)
        parts.append(time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(row["time"])))
        return " | ".join(parts)

    def _pace(self, row: Row, samples_left: int) -> list[str]:
        """All of it is over the same recent steps."""
        seconds = sum(step.seconds for step in self._recent)
        rate = sum(step.samples for step in self._recent) / seconds
        parts = [f"{rate * self._config.model.seq_length:,.0f} tokens/s"]
        if "tflops_per_rank" in row:
            tflops = sum(step.tflops_per_rank * step.seconds for step in self._recent) / seconds
            digits = ",.0f" if tflops >= 100 else ".3g"
            parts.append(f"{tflops:{digits}} TFLOP/s per rank")
        if "mfu" in row:
            mfu = sum(step.mfu * step.seconds for step in self._recent) / seconds
            data = self._config.data
            # The count of FLOPs takes a sample for one document, and attention does less in several.
            is_bound = data.reset_attention_mask or data.trains_on_chats
            parts.append(f"MFU at most {mfu:.1%}" if is_bound else f"MFU {mfu:.1%}")
        parts.append(f"{format_duration(samples_left / rate)} left")
        return parts

    def _say_statistics(self, stats: Mapping[str, Mapping[str, float]]) -> None:
        self.say(f"  of {len(stats)} FP8 tensors, the furthest from healthy (all are in the metrics):")
        for name in sorted(stats, key=lambda name: -_ill_health(stats[name]))[:5]:
            stat = stats[name]
            self.say(
                f"    {stat['snr_db']:5.1f} dB of {stat['healthy_snr_db']:.1f}, "
                f"{stat['saturated']:.2%} saturated, {stat['underflow']:.2%} underflow: {name}"
            )


def _named(metric: str, value: float) -> str:
    name = "order loss" if metric == "sop_loss" else metric
    return f"{name} {value:.4f}" if value == 0 or abs(value) >= 0.01 else f"{name} {value:.2e}"


def _ill_health(stat: Mapping[str, float]) -> float:
    """In lost dB. Each 1% of underflow counts as one, and so does each 0.1% that is clipped."""
    lost = (
        max(stat["healthy_snr_db"] - stat["snr_db"], 0) + 100 * stat["underflow"] + 1000 * stat["saturated"]
    )
    return math.inf if math.isnan(lost) else lost
