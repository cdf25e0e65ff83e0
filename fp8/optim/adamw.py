"""A drop-in AdamW whose moments take three bytes a parameter instead of eight."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from fp8 import delayed
from fp8.formats import E4M3, FLOAT_DTYPES
from fp8.optim.keys import key_of
from fp8.optim.moments import first_moment, new_moments, ratio_of
from fp8.optim.slots import AdamSlot, adamw_step
from fp8.shards import is_sharded, own_offset, own_values, sharded_like

# As in torch: the parameters, and whatever options a user or a scheduler has put there.
ParamGroup = dict[str, Any]


class _State(TypedDict):
    """Of one parameter. It is empty before its first step."""

    step: int
    exp_avg: Tensor
    exp_avg_sq: Tensor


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
    rounding depends on `seed`, the step and the parameter's position alone: replicas stay identical. Parameters
    may be DTensors, whose moments then are too. A group with `flattened=True` holds matrices laid out as vectors.

    A step also advances the delayed scales of the layers that use its parameters. `foreach` and `fused` choose
    among torch's implementations, and change nothing here.
    """

    def __init__(
        self,
        params: ParamsT,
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

    def add_param_group(self, param_group: ParamGroup) -> None:
        _check_options(param_group)
        super().add_param_group(param_group)
        for param in self.param_groups[-1]["params"]:
            if param.dtype not in FLOAT_DTYPES:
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

    def state_dict(self) -> StateDict:
        """`exp_avg` is always m itself, so `torch.optim.AdamW` can go on from it."""
        saved = super().state_dict()
        states = {
            index: _with_first_moment(state)
            for index, state in saved["state"].items()
            if state and _holds_ratio(state)
        }
        return {**saved, "state": saved["state"] | states}

    def load_state_dict(self, state_dict: StateDict) -> None:
        for group in state_dict["param_groups"]:
            _check_options({**group, "capturable": False})  # which only says where torch kept its count
        # The base class would cast each moment to its parameter's dtype.
        super().load_state_dict({**state_dict, "state": {}})
        for group, saved_group in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for index, param in zip(saved_group["params"], group["params"], strict=True):
                if saved := state_dict["state"].get(index):
                    self.state[param] = _loaded(_upgraded(saved), param, _is_compact(saved_group, param))
        for group in self.param_groups:  # a state dict of torch.optim.AdamW lacks ours
            for name, value in self.defaults.items():
                group.setdefault(name, copy.copy(value))

    def __getstate__(self) -> StateDict:
        """Plain pickle cannot load a float8 tensor."""
        return {**super().__getstate__(), "state": _viewed(self.state, E4M3.dtype, torch.uint8)}

    def __setstate__(self, state: StateDict) -> None:
        super().__setstate__({**state, "state": _viewed(state["state"], torch.uint8, E4M3.dtype)})

    def _step_group(self, group: ParamGroup, first_position: int) -> None:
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
                m, v = new_moments(own_values(param).shape, param.device, _is_compact(group, param))
                state.update(step=0, exp_avg=sharded_like(param, m), exp_avg_sq=sharded_like(param, v))
            state["step"] += 1
            grad = param.grad
            if is_sharded(param) and grad.placements != param.placements:  # it may still be a partial sum
                grad = grad.redistribute(placements=param.placements)
            if own_values(param).numel():
                key = group["seed"], state["step"], position
                slot = _slot(param, grad, state, key=key, weight_decay=group["weight_decay"])
                batches[state["step"], param.device].append(slot)
                updated.append((param, slot.master))
        lr, beta1, beta2 = map(float, (group["lr"], *group["betas"]))
        sign = -1.0 if group.get("maximize") else 1.0
        for (step, _), slots in batches.items():
            adamw_step(slots, lr=lr, beta1=beta1, beta2=beta2, eps=group["eps"], step=step, grad_scale=sign)
        for param, master in updated:
            if not (values := own_values(param)).is_contiguous():
                values.copy_(master.view(values.shape))
            torch.autograd.graph.increment_version(param)


def _check_options(group: ParamGroup) -> None:
    for name, reason in _REFUSED.items():
        if group.get(name):
            raise ValueError(f"fp8.optim.AdamW cannot take {name}=True: {reason}")
    if group.get("weight_decay") and not group.get("decoupled_weight_decay", True):
        raise ValueError("fp8.optim.AdamW cannot take decoupled_weight_decay=False: that is torch.optim.Adam")


def _viewed(states: Mapping[Tensor, _State], old: torch.dtype, new: torch.dtype) -> Mapping[Tensor, object]:
    viewed: defaultdict[Tensor, object] = defaultdict(dict)
    for param, state in states.items():
        viewed[param] = copied = state.copy()
        if state and state["exp_avg"].dtype == old:
            copied["exp_avg"] = state["exp_avg"].view(new)
    return viewed


def _holds_ratio(state: _State) -> bool:
    return state["exp_avg"].itemsize == 1


def _with_first_moment(state: _State) -> _State:
    """A compact state as it is saved."""
    m = _combined(first_moment, state["exp_avg"], state["exp_avg_sq"], torch.bfloat16)
    return {**state, "exp_avg": m}


def _upgraded(saved: _State) -> _State:
    """What an earlier release saved, as it is saved now. The first one saved the ratio in the place of m."""
    return _with_first_moment(saved) if _holds_ratio(saved) else saved


def _loaded(saved: _State, param: Tensor, compact: bool) -> _State:
    m = saved["exp_avg"].to(param.device, copy=True).contiguous()
    v = saved["exp_avg_sq"].to(param.device, copy=True).contiguous()
    if m.numel() != param.numel():
        raise ValueError(
            f"a saved moment of shape {tuple(m.shape)} is for a parameter of {tuple(param.shape)}"
        )
    if is_sharded(param) and not is_sharded(m):
        raise ValueError(
            "these moments are whole, but their parameter is sharded; load them with set_state_dict"
        )
    if compact and v.dtype == torch.bfloat16:
        m = _combined(ratio_of, m, v, E4M3.dtype)
    else:
        m = m.float()
        v = v.float()
    return {"step": int(saved["step"]), "exp_avg": m, "exp_avg_sq": v}


def _is_compact(group: ParamGroup, param: Tensor) -> bool:
    return group.get("compact", False) and (param.dim() > 1 or group.get("flattened", False))


def _combined(
    function: Callable[[Tensor, Tensor], Tensor], m: Tensor, v: Tensor, dtype: torch.dtype
) -> Tensor:
    """In pieces, since under ZeRO one tensor is a rank's whole share, and `function` works in FP32."""
    result = torch.empty_like(own_values(m), dtype=dtype, memory_format=torch.contiguous_format)
    pieces = (x.reshape(-1).split(1 << 22) for x in (result, own_values(m), own_values(v)))
    for out, first, second in zip(*pieces, strict=True):
        out.copy_(function(first, second))
    return sharded_like(m, result)


def _slot(param: Tensor, grad: Tensor, state: _State, key: tuple[int, ...], weight_decay: float) -> AdamSlot:
    master = _as_matrix(own_values(param))
    offset = own_offset(param)
    if any(offset[1:]):  # a shard of columns, whose place the logical index does not tell
        key += offset[1:]
    return AdamSlot(
        master=master,
        grad=_as_matrix(own_values(grad)),
        exp_avg=own_values(state["exp_avg"]).view(master.shape),
        exp_avg_sq=own_values(state["exp_avg_sq"]).view(master.shape),
        key=key_of(*key),
        row_offset=offset[0] if param.dim() > 1 else 0,
        col_offset=offset[0] if param.dim() == 1 else 0,
        full_cols=master.shape[1] if param.dim() > 1 else param.numel(),
        weight_decay=weight_decay,
    )


def _as_matrix(x: Tensor) -> Tensor:
    return x.contiguous().view(len(x) if x.dim() > 1 else 1, -1)
