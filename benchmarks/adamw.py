"""The fused AdamW step at each precision of state, against torch.optim.AdamW(fused=True) on FP32 state."""

from __future__ import annotations

import functools

import torch

from benchmarks.timing import best_seconds, common_flags, print_comparison, start
from fp8.formats import E4M3
from fp8.optim.slots import AdamSlot, adamw_step, sum_of_squares

# master, gradient, first moment, second moment
_STATES = {
    "FP16 master, BF16 grad, E4M3 and BF16 moments": (
        torch.float16,
        torch.bfloat16,
        E4M3.dtype,
        torch.bfloat16,
    ),
    "FP32 state": (torch.float32,) * 4,
}


def main() -> None:
    parser = common_flags(__doc__)
    parser.add_argument("--shape", type=int, nargs=2, default=(4096, 1024), metavar=("ROWS", "COLS"))
    parser.add_argument("--tensors", type=int, default=8)
    args = parser.parse_args()
    start(args)
    params = [torch.randn(args.shape, device=args.device) * 0.02 for _ in range(args.tensors)]
    grads = [torch.randn_like(param) * 1e-3 for param in params]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    peer = torch.optim.AdamW(params, lr=1e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    print(f"{sum(param.numel() for param in params):,} parameters")

    for title, (master_dtype, grad_dtype, first, second) in _STATES.items():
        slots = [
            AdamSlot(
                param.to(master_dtype, copy=True),
                grad.to(grad_dtype, copy=True),
                torch.zeros_like(param).to(first),
                torch.zeros_like(param).to(second),
                key=key,
                weight_decay=0.1,
            )
            for key, (param, grad) in enumerate(zip(params, grads, strict=True))
        ]
        ours = functools.partial(adamw_step, slots, lr=1e-4, beta1=0.9, beta2=0.95, eps=1e-8, step=10)
        seconds = best_seconds({"ours": ours, "torch fused AdamW, FP32": peer.step}, args.device, args.rounds)
        print_comparison(title, seconds)

    norms = {
        "ours": lambda: sum_of_squares(grads),
        "torch's FP32 norm": lambda: torch.nn.utils.get_total_norm(grads),
    }
    print_comparison("sum of squares, FP32", best_seconds(norms, args.device, args.rounds))


if __name__ == "__main__":
    main()
