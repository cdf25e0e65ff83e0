"""The kernels at the two ends of a language model: the softmax of its loss, and the gradient of its embedding.

A rank holds the logits of the tokens from `first_token` on. Only the first `columns` of them take part, since the
rest pad the vocabulary.
"""

from __future__ import annotations

import torch
from torch import Tensor

from fp8.kernels.fields import Field, matrix
from fp8.kernels.launch import Cost, Kernel
from fp8.kernels.operand import as_matrix, check_float, check_tensor

_LOGITS = "Tensor logits, Tensor labels, int first_token, int columns"


def _softmax_layout(
    logits: Tensor, labels: Tensor, first_token: int, columns: int, *per_row: Tensor | None
) -> list[Field]:
    check_float("logits", logits.dtype)
    check_tensor("labels", labels, logits.shape[:-1], torch.int64, logits.device)
    if not 0 <= columns <= logits.shape[-1]:
        raise ValueError(f"{columns} columns do not lie within {logits.shape[-1]} logits")
    for x in per_row:
        if x is not None:
            check_tensor("a value for each row", x, labels.shape, torch.float32, logits.device)
    return [*matrix(logits), labels, first_token, columns, *per_row]


def _scores(logits: Tensor, labels: Tensor, first_token: int, columns: int) -> tuple[Tensor, Tensor]:
    """The logits in FP32 with -Inf for the padding, and a mask of the labels."""
    tokens = torch.arange(logits.shape[-1], device=logits.device)
    is_label = (tokens == labels[..., None] - first_token) & (tokens < columns)
    return logits.float().masked_fill(tokens >= columns, -torch.inf), is_label


def _statistics_reference(
    logits: Tensor,
    labels: Tensor,
    first_token: int,
    columns: int,
    peak: Tensor,
    total: Tensor,
    target: Tensor,
) -> None:
    scores, is_label = _scores(logits, labels, first_token, columns)
    peak.copy_(scores.amax(-1).clamp(min=torch.finfo(torch.float32).min))
    total.copy_((scores - peak[..., None]).exp().sum(-1))
    target.copy_(scores.where(is_label, 0.0).sum(-1))


# For each row: its largest logit, the sum of exp(logit - peak), and the label's logit, or 0 if that is not here.
softmax_statistics = Kernel(
    "softmax_statistics",
    f"{_LOGITS}, Tensor(a!) peak, Tensor(b!) total, Tensor(c!) target",
    layout=lambda *args: [*_softmax_layout(*args), None, *matrix(None)],
    reference=_statistics_reference,
)


def _gradient_layout(
    logits: Tensor,
    labels: Tensor,
    first: int,
    columns: int,
    peak: Tensor,
    total: Tensor,
    dy: Tensor,
    out: Tensor,
) -> list[Field]:
    check_tensor("out", out, logits.shape, logits.dtype, logits.device)
    return [*_softmax_layout(logits, labels, first, columns, peak, total, None, dy), *matrix(out)]


def _gradient_reference(
    logits: Tensor,
    labels: Tensor,
    first: int,
    columns: int,
    peak: Tensor,
    total: Tensor,
    dy: Tensor,
    out: Tensor,
) -> None:
    scores, is_label = _scores(logits, labels, first, columns)
    out.copy_(((scores - peak[..., None]).exp() / total[..., None] - is_label.float()) * dy[..., None])


# (softmax - one-hot) * upstream, from the peak and the total over all ranks. `out` may be `logits`.
softmax_gradient = Kernel(
    "softmax_gradient",
    f"{_LOGITS}, Tensor peak, Tensor total, Tensor upstream, Tensor(a!) out",
    layout=_gradient_layout,
    reference=_gradient_reference,
)


def _rows_layout(x: Tensor, ids: Tensor, order: Tensor, total: Tensor) -> list[Field]:
    check_float("x", x.dtype)
    check_float("total", total.dtype)
    check_tensor("total", total, (len(total), x.shape[-1]), total.dtype, x.device)
    for name, index in (("ids", ids), ("order", order)):
        check_tensor(name, index, (x.shape[:-1].numel(),), torch.int64, x.device)
    return [*matrix(total), *matrix(x), ids, order]


def _rows_reference(x: Tensor, ids: Tensor, order: Tensor, total: Tensor) -> None:
    sums = total.new_zeros(len(total) + 2, total.shape[1], dtype=torch.float32)
    total += sums.index_add_(0, ids.clamp(-1, len(total)) + 1, as_matrix(x)[order].float())[1:-1]


add_indexed_rows = Kernel(
    "add_indexed_rows",
    "Tensor x, Tensor ids, Tensor order, Tensor(a!) total",
    layout=_rows_layout,
    reference=_rows_reference,
    cost=lambda x, ids, order, total: Cost(1, x.nbytes + 2 * min(x.numel(), total.numel()) * total.itemsize),
)


def add_rows(total: Tensor, ids: Tensor, x: Tensor) -> None:
    """`total[id] += row` for each id and its row of `x`, passing over the ids that `total` has no row for.

    The rows of one id are summed in FP32 and in their order, and no other row of `total` is touched.
    """
    add_indexed_rows(x, *ids.flatten().long().sort(stable=True), total)
