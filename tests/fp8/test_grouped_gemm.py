"""A GPU's grouped products, on a stand-in that finds each group's operands and scales as torch's CUDA kernel does."""

import itertools
from unittest import mock

import pytest
import torch

from fp8 import Recipe
from fp8.kernels.producers import Production
from fp8.mcore.proofs import Uses, _prove_grouped_gemms
from fp8.target import Target

pytestmark = pytest.mark.skipif(torch.__version__ < "2.9", reason="torch has no grouped GEMM")
H100 = Target(True, (9, 0), (2, 11), (13, 0))


def scaled_grouped_mm(a, b, a_scale, b_scale, ends, **options):
    meta = (
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
        for x in (a, b, a_scale, b_scale, ends)
    )
    torch.ops.aten._scaled_grouped_mm(*meta, **options)  # torch's own checks
    spans, a, b = [slice(*edges) for edges in itertools.pairwise([0, *ends.tolist()])], a.float(), b.float()
    if b.dim() == 3:
        return torch.cat(
            [a[s] @ b[g] * a_scale[s, None] * b_scale[g] for g, s in enumerate(spans)]
        ).bfloat16()
    a_scale, b_scale = a_scale.view(len(spans), -1, 1), b_scale.view(len(spans), 1, -1)
    return (torch.stack([a[:, s] @ b[s] for s in spans]) * a_scale * b_scale).bfloat16()


def prove(recipe, kernel):
    uses = Uses(
        torch.bfloat16, torch.float32, True, Recipe(recipe), True, Production.SWIGLU, 64, False, 128, False
    )
    with mock.patch.object(torch, "_scaled_grouped_mm", side_effect=kernel) as calls:
        _prove_grouped_gemms(uses, H100, torch.device("cpu"))
    return calls.call_count


@pytest.mark.parametrize(("recipe", "calls"), [("tensorwise", 4), ("rowwise", 4), ("blockwise", 0)])
def test_each_product_is_one_call(recipe, calls):
    assert prove(recipe, scaled_grouped_mm) == 2 * calls  # the check tries a small size and a large one


def test_the_check_at_start_up_sees_scales_in_another_order():
    def wrong(a, b, a_scale, b_scale, ends, **options):
        return scaled_grouped_mm(a, b, a_scale, b_scale.roll(1), ends, **options)

    with pytest.raises(AssertionError, match="dB from exact"):
        prove("rowwise", wrong)
