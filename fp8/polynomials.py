"""The polynomials of Muon's Newton-Schulz iteration, and the scales of its result. This needs no torch.

A step takes each singular value s to a s + b s^3 + c s^5. The names are those of Megatron-LM's flags.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

Polynomial = tuple[float, float, float]  # a, b and c

JORDANS: Polynomial = (3.4445, -4.7750, 2.0315)  # of the first Muon, and of torch's


class Iteration(NamedTuple):
    polynomials: tuple[Polynomial, ...]
    starts_over: bool  # after its last step, which is otherwise repeated
    # A step's input is divided by this in BF16, where rounding lifts a singular value beyond the polynomial's range.
    margin: float = 1.0

    def first(self, steps: int, in_bf16: bool) -> tuple[Polynomial, ...]:
        count = len(self.polynomials)
        places = (step % count if self.starts_over else min(step, count - 1) for step in range(steps))
        margin = self.margin if in_bf16 else 1.0
        chosen = (self.polynomials[place] for place in places)
        return tuple((a / margin, b / margin**3, c / margin**5) for a, b, c in chosen)


ITERATIONS = {
    "simple": Iteration((JORDANS,), starts_over=True),
    "quintic": Iteration(
        (
            (4.0848, -6.8946, 2.9270),
            (3.9505, -6.3029, 2.6377),
            (3.7418, -5.5913, 2.3037),
            (2.8769, -3.1427, 1.2046),
            (2.8366, -3.0525, 1.2012),
        ),
        starts_over=True,
    ),
    "polar_express": Iteration(
        (
            (8.2051, -22.9019, 16.4607),
            (4.0664, -2.8612, 0.5184),
            (3.9096, -2.8234, 0.5250),
            (3.2856, -2.4153, 0.4853),
            (2.2779, -1.6198, 0.3985),
            (1.8726, -1.2307, 0.3585),
            (1.8564, -1.2132, 0.3568),
            (1.8750, -1.2500, 0.3750),
        ),
        starts_over=False,
    ),
    "cans": Iteration(
        (
            (8.4703, -25.1081, 18.6293),
            (4.1828, -3.1087, 0.5806),
            (3.9619, -2.9541, 0.5630),
            (3.2866, -2.4647, 0.5074),
            (2.2737, -1.6447, 0.4162),
        ),
        starts_over=False,
        margin=1.01,
    ),
    "aol": Iteration(
        (
            (4.0098, -7.0585, 2.4635),
            (3.4585, -5.5479, 2.5959),
            (2.7573, -3.2939, 1.4254),
            (2.7215, -3.0494, 1.3169),
        ),
        starts_over=True,
    ),
    "deepseekv4": Iteration((*[JORDANS] * 8, *[(2.0, -1.5, 0.5)] * 2), starts_over=False),
}

# By a matrix's outputs and inputs.
SCALES: dict[str, Callable[[int, int], float]] = {
    "spectral": lambda outputs, inputs: math.sqrt(max(outputs, inputs)),  # its values are then about 1
    "unit_rms_norm": lambda outputs, inputs: math.sqrt(outputs / inputs),
    "shape_scaling": lambda outputs, inputs: math.sqrt(max(1, outputs / inputs)),
}


def step_flops(rows: int, cols: int) -> int:
    """Of the three products of one step."""
    short, long = sorted((rows, cols))
    return 2 * short * short * (2 * long + short)
