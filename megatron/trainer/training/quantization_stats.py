"""Measures what FP8 loses in one step, for each layer's operands and for each link."""

import contextlib
import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from fp8 import ScaledTensor, mesh
from fp8.comm.codec import FP8Codec
from fp8.matmuls import FP8Matmuls
from megatron.trainer.cluster.ranks import from_every_rank
from megatron.trainer.engine.stepping import Engine

_BEST_DB = 99.0  # stands for no error at all, which JSON could not hold as infinity


class QuantizationStats:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # By name: signal, noise, saturated, underflowed, values, and healthy dB x values.
        self._sums: dict[str, Tensor] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watches the casts of the step run inside. It changes no result, but slows that step."""
        model_state = self._engine.state
        watched: list[FP8Matmuls | FP8Codec] = []
        for name, matmuls in model_state.matmuls.items():
            matmuls.probe = functools.partial(self._record_operand, name)
            watched.append(matmuls)
        for attribute, kind in mesh.LINKS.items():
            link = getattr(self._engine.rank.links, attribute)
            if link is not None and isinstance(link.codec, FP8Codec):
                name = attribute if kind.counted_as == mesh.OTHER else kind.fp8_with[-1]
                link.codec.probe = functools.partial(self._record, f"link.{name}")
                watched.append(link.codec)
        try:
            yield
        finally:
            for owner in watched:
                owner.probe = None
        for state in model_state.states:
            if isinstance(state.weight, ScaledTensor) and state.owns:
                owned = state.weight.rows(state.owns.start, state.owns.stop)
                self._record(state.placement.name, state.master, owned.first_columns(state.master.shape[1]))

    def collect(self) -> dict[str, dict[str, float]]:
        """Over all ranks: signal to noise in dB, and the shares of values that were clipped or became zero."""
        everyone = from_every_rank({name: sums.cpu() for name, sums in self._sums.items()})
        self._sums = {}
        report = {}
        for name in dict.fromkeys(name for sums in everyone for name in sums):
            total = torch.stack([sums[name] for sums in everyone if name in sums]).sum(0)
            signal, noise, saturated, underflowed, values, healthy = total.tolist()
            snr = _BEST_DB if noise == 0 else 10 * math.log10(signal / noise or math.nan)
            report[name] = {"snr_db": snr, "saturated": saturated / values, "underflow": underflowed / values}
            report[name]["healthy_snr_db"] = healthy / values
        return report

    def _record_operand(self, layer: str, operand: str, x: Tensor, cast: ScaledTensor) -> None:
        self._record(f"{layer}.{operand}", x, cast)

    @torch.no_grad()
    def _record(self, name: str, x: Tensor, cast: ScaledTensor) -> None:
        exact = x.float().view(cast.shape)
        decoded = cast.dequantize()
        at_limit = cast.data.float().abs() == cast.format.max
        norms = [
            torch.linalg.vector_norm(part, dtype=torch.float64) ** 2 for part in (exact, exact - decoded)
        ]
        counts = [(at_limit & (exact.abs() > decoded.abs())).sum(), ((decoded == 0) & (exact != 0)).sum()]
        healthy = 13.5 + 6 * cast.format.mantissa_bits  # of Gaussian values
        sizes = [norms[0].new_full((), size) for size in (x.numel(), healthy * x.numel())]
        sums = torch.stack([*norms, *(count.double() for count in counts), *sizes])
        self._sums[name] = self._sums.get(name, 0) + sums
