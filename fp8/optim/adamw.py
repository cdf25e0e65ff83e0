"""A drop-in AdamW whose moments take three bytes a parameter instead of eight."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from fp8.kernels.adamw import AdamSlot, adamw_step
from fp8.optim.keys import key_of
from fp8.optim.moments import new_moments


class AdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW`'s update, in one fused kernel.

    Matrices get compact moments unless `compact=False`, also a per-group option; vectors always keep FP32.
    A 16-bit parameter is its own master and is rounded stochastically, so small updates are not lost. All
    rounding depends on `seed`, the step and the parameter's position alone: replicas stay identical.

    A step also refreshes the `fp8.Linear` layers that use its parameters, which lets them cast each weight
    once a step.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        compact: bool = True,
        seed: int = 0,
    ) -> None:
        if min(lr, eps, weight_decay) < 0 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(
                f"got lr={lr}, eps={eps}, weight_decay={weight_decay}, betas={betas}; none may be negative, "
                "and the betas must be below 1"
            )
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "compact": compact, "seed": seed})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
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
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # The base class would cast each moment to its parameter's dtype, and the ratio would pass for m.
        super().load_state_dict({**state_dict, "state": {}})
        saved_ids = (index for group in state_dict["param_groups"] for index in group["params"])
        params = (param for group in self.param_groups for param in group["params"])
        for index, param in zip(saved_ids, params, strict=True):
            if (saved := state_dict["state"].get(index)) is None:
                continue
            state = self.state[param] = {"step": int(saved["step"])}
            compact = saved["exp_avg"].dtype.itemsize == 1
            for name in ("exp_avg", "exp_avg_sq"):
                dtype = saved[name].dtype if compact else torch.float32
                state[name] = saved[name].to(param.device, dtype, copy=True).contiguous()
        for group in self.param_groups:  # a state dict of torch.optim.AdamW lacks ours
            for name, value in self.defaults.items():
                group.setdefault(name, copy.copy(value))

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
                moments = new_moments(param.shape or (1,), param.device, group["compact"] and param.dim() > 1)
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
        (beta1, beta2), lr = group["betas"], float(group["lr"])
        for (step, _), slots in batches.items():
            adamw_step(slots, lr=lr, beta1=beta1, beta2=beta2, eps=group["eps"], step=step, grad_scale=1.0)
        for param, master in updated:
            if not param.is_contiguous():
                param.copy_(master.view(param.shape))
            torch.autograd.graph.increment_version(param)
            users, param.fp8_users = getattr(param, "fp8_users", ()), set()
            for user in users:
                user.end_step()


def _as_matrix(x: Tensor) -> Tensor:
    return x.contiguous().view(len(x) if x.dim() > 1 else 1, -1)
