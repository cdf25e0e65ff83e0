"""Split GEMMs against whole ones, for every rank, when they are recorded and when they are replayed."""

import pytest
import torch

from fp8.cast import quantize
from fp8.comm import Pending
from fp8.delayed import GRADIENT
from fp8.formats import E4M3, E5M2
from fp8.matmuls import FP8Matmuls, Part
from fp8.recipes import as_recipe
from fp8.target import Target
from megatron.trainer.support.quiet import quiet_megatron
from tests.fp8.kernels.test_cublaslt import HOPPER, install
from tests.fp8.kernels.test_shards import sent

with quiet_megatron():
    from fp8.mcore.layers.shard_products import gathered_product
    from fp8.mcore.parallel.parts import Parts, arriving_parts, departing_parts

ROWS, WHOLE = 32, (64,)


class Peers:
    """A link whose other members' messages arrive only when they are waited for."""

    def __init__(self, rank, messages):
        self.rank, self.size, self.messages = rank, len(messages), messages

    def gather_messages(self, message, messages):
        def steps():
            messages.fill_(0xFF)
            yield
            messages.copy_(self.messages)[self.rank] = message

        return Pending(steps())


@pytest.mark.parametrize(
    ("rank", "parts"),
    [
        (0, None),
        (0, Parts(Part(0, 32, 0, WHOLE), (Part(32, 64, 32, WHOLE),))),
        (1, Parts(Part(0, 32, 32, WHOLE), (Part(0, 32, 0, WHOLE),))),
        (0, Parts(Part(0, 16, 0, WHOLE), (Part(16, 64, 16, WHOLE),))),
        (1, Parts(Part(16, 32, 48, WHOLE), (Part(0, 48, 0, WHOLE),))),
    ],
)
def test_a_gathered_gradient_gives_the_whole_product(monkeypatch, rank, parts):
    model, matmuls = install(monkeypatch, algorithms=1), FP8Matmuls(as_recipe("tensorwise"), HOPPER)
    draw = torch.Generator().manual_seed(0)
    for _ in range(3):
        # Small whole numbers are exact in FP8 under either rank's scale, and so are their products.
        shards = [torch.randint(-4, 5, (ROWS, 48), generator=draw).float() * size for size in (1, 8)]
        weight = torch.randint(-8, 9, (80, 48), generator=draw).float()
        link = Peers(rank, sent([quantize(shard, E5M2) for shard in shards]))
        options = {"operand": GRADIENT, "record": True, "summed": True, "parts": parts}
        got = gathered_product(matmuls, link, shards[rank], quantize(weight, E4M3), None, **options)
        assert torch.equal(got.product, torch.cat(shards) @ weight.T)
        assert torch.equal(got.transposed.dequantize(), torch.cat(shards).T)
        assert torch.equal(got.sums.sum(0), shards[rank].sum(0))
    assert model.products == 3 * (1 if parts is None else 2)


def moved(parts, own, others):
    """The result's rows, if a GEMM only copied them."""
    out = torch.full(parts.hiding.shape, -1)[..., None]
    for part, rows in ((parts.hiding, own), *((part, others) for part in parts.rest)):
        assert (part.rows_of(out) == -1).all()
        part.rows_of(out).copy_(rows[part.start : part.stop, None])
    return out.squeeze(-1)


@pytest.mark.parametrize(("ranks", "target"), [(2, HOPPER), (4, Target())], ids=["by waves", "by ranks"])
@pytest.mark.parametrize(("cols", "depth"), [(7680, 5120), (5120, 2560), (5120, 10240)])
def test_the_parts_put_each_row_in_its_place_once(ranks, target, cols, depth):
    rows = torch.arange(ranks * 1024)
    for rank, own in enumerate(rows.chunk(ranks)):
        arriving = arriving_parts(ranks, rank, target, 1024, cols, depth, 1)
        assert torch.equal(moved(arriving, own, rows), rows)
        departing = departing_parts(ranks, rank, target, len(rows), cols, depth, 1, 2)
        others = [part for member, part in enumerate(rows.chunk(ranks)) if member != rank]
        assert torch.equal(
            moved(departing, rows, rows), torch.stack([*others, own] if rank else [own, *others])
        )
