"""Reading any rectangle of a tensor that `torch.save` wrote."""

import pytest
import torch

from megatron.trainer.checkpoint.archive import Archive
from megatron.trainer.checkpoint.stored import Piece, StoredTensor
from megatron.trainer.storage.schema import Box


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize(
    "box", [((0, 0), (100, 3000)), ((7, 0), (9, 3000)), ((3, 5), (90, 2900)), ((50, 1490), (80, 20))]
)
def test_rectangles_of_plain_transposed_sliced_and_wider_pieces(tmp_path, dtype, box):
    whole = torch.randn(100, 3000).to(dtype)
    parts = {
        Box((0, 0), (20, 3000)): whole[:20],
        Box((20, 0), (40, 1500)): whole[20:60, :1500],
        Box((20, 1500), (40, 1500)): whole[20:60, 1500:].T.contiguous().T,
        Box((60, 0), (40, 3000)): whole[60:].float(),
    }
    torch.save(list(parts.values()), tmp_path / "parts.pt")
    archive = Archive(tmp_path / "parts.pt")
    extents = map(archive.extent, archive.value)
    pieces = [
        Piece(place, lambda extent=extent: extent) for place, extent in zip(parts, extents, strict=True)
    ]
    padded = torch.cat([whole.float(), torch.zeros(30, 3000)])
    read = StoredTensor((100, 3000), dtype, pieces).read(Box(*box))
    assert read.dtype == dtype and torch.equal(read.float(), padded[Box(*box).within(Box.whole((130, 3000)))])
