"""AdamW and Muon with low-precision state."""

from fp8.optim.adamw import AdamW
from fp8.optim.muon import Muon
from fp8.optim.placement import Placement, StateBlock

__all__ = ["AdamW", "Muon", "Placement", "StateBlock"]
