"""A drop-in AdamW whose moments take three bytes a parameter instead of eight."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from fp8 import delayed
from fp8.formats import E4M3
from fp8.optim.keys import key_of
from fp8.optim.moments import first_moment, new_moments, ratio_of
from fp8.optim.slots import AdamSlot, adamw_step

# torch's options that are refused when set, and why.
_REFUSED = {
    "amsgrad": "it keeps no largest second moment",
    "capturable": "it counts steps on the host, where a CUDA graph would not see them",
    "differentiable": "its kernel has no gradient",
}


class AdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW`'s update, in one fused kernel.

    Matrices get compact moments unless `compact=False`, also a per-group option; vectors always keep FP32.
    A 16-bit parameter is its own master and is rounded stochastically, so small updates are not lost. All
    rounding depends on `seed`, the step and the parameter's position alone: replicas stay identical.

    A step also advances the delayed scales of the layers that use its parameters. `foreach` and `fused` choose
    among torch's implementations, and change nothing here.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        compact: bool = True,
        seed: int = 0,
    ) -> None:
        if min(lr, eps, weight_decay) < 0 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(
                f"got lr={lr}, eps={eps}, weight_decay={weight_decay}, betas={betas}; none may be negative, "
                "and the betas must be below 1"
            )
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        _check_options({"amsgrad": amsgrad, "capturable": capturable, "differentiable": differentiable})
        super().__init__(params, {**defaults, "maximize": maximize, "compact": compact, "seed": seed})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _check_options(param_group)
        super().add_param_group(param_group)
        for param in self.param_groups[-1]["params"]:
            if param.dtype not in (torch.float32, torch.bfloat16, torch.float16):
                raise TypeError(
                    f"a parameter is {param.dtype}; fp8.optim.AdamW takes float32, bfloat16 or float16"
                )

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        position = 0
        for group in self.param_groups:
            self._step_group(group, position)
            position += len(group["params"])
        delayed.advance_for(param for group in self.param_groups for param in group["params"])
        return loss

    def state_dict(self) -> dict[str, Any]:
        """`exp_avg` is always m itself, so `torch.optim.AdamW` can go on from it."""
        saved = super().state_dict()
        states = {
            index: {**state, "exp_avg": first_moment(state["exp_avg"], state["exp_avg_sq"])}
            for index, state in saved["state"].items()
            if state and state["exp_avg"].itemsize == 1
        }
        return {**saved, "state": saved["state"] | states}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for group in state_dict["param_groups"]:
            _check_options({**group, "capturable": False})  # which only says where torch kept its count
        # The base class would cast each moment to its parameter's dtype.
        super().load_state_dict({**state_dict, "state": {}})
        for group, saved_group in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for index, param in zip(saved_group["params"], group["params"], strict=True):
                if saved := state_dict["state"].get(index):
                    self.state[param] = _loaded(saved, param, saved_group.get("compact", False))
        for group in self.param_groups:  # a state dict of torch.optim.AdamW lacks ours
            for name, value in self.defaults.items():
                group.setdefault(name, copy.copy(value))

    def __getstate__(self) -> dict[str, Any]:
        """Plain pickle cannot load a float8 tensor."""
        return {**super().__getstate__(), "state": _viewed(self.state, E4M3.dtype, torch.uint8)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "state": _viewed(state["state"], torch.uint8, E4M3.dtype)})

    def _step_group(self, group: dict[str, Any], first_position: int) -> None:
        batches: defaultdict[tuple[int, torch.device], list[AdamSlot]] = defaultdict(list)
        updated = []
        for position, param in enumerate(group["params"], first_position):
            if param.grad is None or not param.numel():
                continue
            if param.grad.is_sparse:
                raise TypeError(
                    "fp8.optim.AdamW takes no sparse gradients; build the embedding with sparse=False"
                )
            state = self.state[param]
            if not state:
                moments = new_moments(param.shape, param.device, group["compact"] and param.dim() > 1)
                state.update(step=0, exp_avg=moments[0], exp_avg_sq=moments[1])
            state["step"] += 1
            master = _as_matrix(param.detach())
            batches[state["step"], param.device].append(
                AdamSlot(
                    master=master,
                    grad=_as_matrix(param.grad),
                    exp_avg=state["exp_avg"].view(master.shape),
                    exp_avg_sq=state["exp_avg_sq"].view(master.shape),
                    key=key_of(group["seed"], state["step"], position),
                    full_cols=master.shape[1],
                    weight_decay=group["weight_decay"],
                )
            )
            updated.append((param, master))
        lr, beta1, beta2 = map(float, (group["lr"], *group["betas"]))
        sign = -1.0 if group.get("maximize") else 1.0
        for (step, _), slots in batches.items():
            adamw_step(slots, lr=lr, beta1=beta1, beta2=beta2, eps=group["eps"], step=step, grad_scale=sign)
        for param, master in updated:
            if not param.is_contiguous():
                param.copy_(master.view(param.shape))
            torch.autograd.graph.increment_version(param)


def _check_options(group: dict[str, Any]) -> None:
    for name, reason in _REFUSED.items():
        if group.get(name):
            raise ValueError(f"fp8.optim.AdamW cannot take {name}=True: {reason}")
    if group.get("weight_decay") and not group.get("decoupled_weight_decay", True):
        raise ValueError("fp8.optim.AdamW cannot take decoupled_weight_decay=False: that is torch.optim.Adam")


def _viewed(states: dict[Any, Any], old: torch.dtype, new: torch.dtype) -> dict[Any, Any]:
    viewed = defaultdict(dict, {param: dict(state) for param, state in states.items()})
    for state in viewed.values():
        if state and state["exp_avg"].dtype == old:
            state["exp_avg"] = state["exp_avg"].view(new)
    return viewed


def _loaded(saved: dict[str, Any], param: Tensor, compact: bool) -> dict[str, Any]:
    """A one-byte `exp_avg` is the ratio already, as the first release saved it."""
    m, v = (saved[name].to(param.device, copy=True).contiguous() for name in ("exp_avg", "exp_avg_sq"))
    if m.numel() != param.numel():
        raise ValueError(
            f"a saved moment of shape {tuple(m.shape)} is for a parameter of {tuple(param.shape)}"
        )
    if m.itemsize > 1:
        compact = compact and param.dim() > 1 and v.dtype == torch.bfloat16
        m, v = (ratio_of(m, v), v) if compact else (m.float(), v.float())
    return {"step": int(saved["step"]), "exp_avg": m, "exp_avg_sq": v}


def _as_matrix(x: Tensor) -> Tensor:
    return x.contiguous().view(len(x) if x.dim() > 1 else 1, -1)
