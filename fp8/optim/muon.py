"""A drop-in Muon whose momentum takes one byte a parameter."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from fp8 import delayed
from fp8.formats import FLOAT_DTYPES
from fp8.kernels.muon import descend
from fp8.kernels.operand import signed_key
from fp8.optim.adamw import ParamGroup
from fp8.optim.keys import key_of
from fp8.optim.momentum import Momentum
from fp8.optim.orthogonal import USUAL_EPS, orthogonalized
from fp8.polynomials import JORDANS, SCALES, Polynomial
from fp8.shards import is_sharded, own_offset, own_values, sharded_like

# torch's names, and what each multiplies the update of a matrix with so many outputs and inputs by.
_ADJUSTMENTS: dict[str | None, Callable[[int, int], float]] = {
    None: SCALES["shape_scaling"],
    "original": SCALES["shape_scaling"],
    "match_rms_adamw": lambda outputs, inputs: 0.2 * SCALES["spectral"](outputs, inputs),
}


class Muon(torch.optim.Optimizer):
    """`torch.optim.Muon`'s update, for matrices only. The two load each other's state dicts.

    The momentum is int8 unless `compact=False`, also a per-group option. It and 16-bit parameters are rounded
    stochastically, as in `fp8.optim.AdamW`. A parameter may be a DTensor: each rank then keeps its share of the
    momentum, but orthogonalizes the whole matrix.

    A step also advances the delayed scales of the layers that use its parameters.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Polynomial = JORDANS,
        eps: float = USUAL_EPS,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        compact: bool = True,
        seed: int = 0,
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "compact": compact,
            "seed": seed,
        }
        super().__init__(params, defaults)

    def add_param_group(self, param_group: ParamGroup) -> None:
        super().add_param_group(param_group)
        try:
            _check_group(self.param_groups[-1])
        except ValueError:
            self.param_groups.pop()
            raise

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        pairs = [(param, group) for group in self.param_groups for param in group["params"]]
        for position, (param, group) in enumerate(pairs):
            if param.grad is not None and param.numel():
                self._update(param, param.grad, group, position)
        delayed.advance_for(param for param, _ in pairs)
        return loss

    def state_dict(self) -> StateDict:
        """`momentum_buffer` is always the momentum itself. BF16 holds a compact one exactly."""
        saved = super().state_dict()
        states = {}
        for group, saved_group in zip(self.param_groups, saved["param_groups"], strict=True):
            for param, index in zip(group["params"], saved_group["params"], strict=True):
                if state := saved["state"].get(index):
                    momentum = state["momentum_buffer"]
                    m = momentum.values if momentum.exponents is None else momentum.decoded().bfloat16()
                    states[index] = {"step": state["step"], "momentum_buffer": sharded_like(param, m)}
        return {**saved, "state": states}

    def load_state_dict(self, state_dict: StateDict) -> None:
        if any(state and "momentum_buffer" not in state for state in state_dict["state"].values()):
            raise ValueError("this state dict has no momentum_buffer, so it is not of a Muon")
        # The base class would cast the momentum to its parameter's dtype.
        super().load_state_dict({**state_dict, "state": {}})
        for group, saved_group in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for name, value in self.defaults.items():  # a state dict of torch.optim.Muon lacks ours
                group.setdefault(name, copy.copy(value))
            for param, index in zip(group["params"], saved_group["params"], strict=True):
                if saved := state_dict["state"].get(index):
                    m = own_values(saved["momentum_buffer"]).to(param.device)
                    if m.shape != own_values(param).shape:
                        raise ValueError(
                            f"a saved momentum of shape {tuple(m.shape)} is for a parameter of which this rank "
                            f"has {tuple(own_values(param).shape)}"
                        )
                    momentum = Momentum.of(m, group["compact"])
                    self.state[param] = {"step": int(saved.get("step", 0)), "momentum_buffer": momentum}

    def _update(self, param: Tensor, grad: Tensor, group: ParamGroup, position: int) -> None:
        if grad.is_sparse:
            raise TypeError("fp8.optim.Muon takes no sparse gradients; give an embedding to AdamW")
        if is_sharded(param) and is_sharded(grad):  # it may still be a partial sum
            grad = grad.redistribute(placements=param.placements)
        master = own_values(param)
        state = self.state[param]
        if not state:
            state.update(
                step=0, momentum_buffer=Momentum.zeros(master.shape, master.device, group["compact"])
            )
        state["step"] += 1
        top, left = own_offset(param)
        key = group["seed"], state["step"], position
        direction = torch.empty(master.shape, dtype=torch.bfloat16, device=master.device)
        state["momentum_buffer"].advance(
            own_values(grad),
            direction,
            beta=group["momentum"],
            nesterov=group["nesterov"],
            key=key_of(*key, top, left),
        )
        whole = sharded_like(param, direction)
        whole = whole.full_tensor() if is_sharded(whole) else whole
        (update,) = orthogonalized(
            whole[None], [group["ns_coefficients"]] * group["ns_steps"], eps=group["eps"]
        )
        outputs, inputs = param.shape
        lr = float(group["lr"])
        descend(
            update[top : top + master.shape[0], left : left + master.shape[1]],
            master,
            None,
            None,
            signed_key(key_of(*key)),
            top * inputs + left,
            inputs,
            1.0 - lr * group["weight_decay"],
            lr * _ADJUSTMENTS[group["adjust_lr_fn"]](outputs, inputs),
        )
        torch.autograd.graph.increment_version(param)


def _check_group(group: ParamGroup) -> None:
    for param in group["params"]:
        if param.dim() != 2 or param.dtype not in FLOAT_DTYPES:
            raise ValueError(
                f"fp8.optim.Muon takes matrices of float32, bfloat16 or float16, and not a {param.dtype} of shape "
                f"{tuple(param.shape)}; give that to fp8.optim.AdamW"
            )
    if min(group["lr"], group["weight_decay"]) < 0 or not 0 <= group["momentum"] < 1:
        raise ValueError(
            f"got lr={group['lr']}, weight_decay={group['weight_decay']}, momentum={group['momentum']}; none may be "
            "negative, and the momentum must be below 1"
        )
    if not (1 <= group["ns_steps"] < 100 and len(group["ns_coefficients"]) == 3 and group["eps"] > 0):
        raise ValueError(
            "fp8.optim.Muon needs ns_steps from 1 to 99, three ns_coefficients, and an eps above 0"
        )
    if group["adjust_lr_fn"] not in _ADJUSTMENTS:
        raise ValueError(f"adjust_lr_fn is {group['adjust_lr_fn']!r}; give 'original' or 'match_rms_adamw'")
