"""Split GEMMs against whole ones, for every rank, when they are recorded and when they are replayed."""

import pytest
import torch

from fp8.cast import quantize
from fp8.comm import Pending
from fp8.delayed import GRADIENT
from fp8.formats import E4M3, E5M2
from fp8.matmuls import FP8Matmuls, Part
from fp8.recipes import as_recipe
from megatron.trainer.support.quiet import quiet_megatron
from tests.fp8.kernels.test_cublaslt import HOPPER, install
from tests.fp8.kernels.test_shards import sent

with quiet_megatron():
    from fp8.mcore.layers.shard_products import gathered_product
    from fp8.mcore.parallel.parts import Parts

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
        options = {"operand": GRADIENT, "record": True, "transposed": True, "summed": True, "parts": parts}
        got = gathered_product(matmuls, link, shards[rank], quantize(weight, E4M3), None, **options)
        assert torch.equal(got.product, torch.cat(shards) @ weight.T)
        assert torch.equal(got.transposed.dequantize(), torch.cat(shards).T)
        assert torch.equal(got.sums.sum(0), shards[rank].sum(0))
    assert model.products == 3 * (1 if parts is None else 2)
