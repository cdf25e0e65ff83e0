"""The first rows of the tokens that a tokenizer has gained since a checkpoint was saved."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from megatron.trainer.checkpoint.stored import Readable
from megatron.trainer.model.parameters import Shape
from megatron.trainer.storage import schema
from megatron.trainer.storage.schema import Box


def grown(weights: Mapping[str, Readable], added: range) -> dict[str, Readable]:
    """Each new row is the mean of the old ones. Its logit is then their mean, which takes next to no probability."""
    return {
        name: _Grown(tensor, added) if schema.has_vocab_rows(name) else tensor
        for name, tensor in weights.items()
    }


@dataclass(frozen=True)
class _Grown:
    old: Readable
    added: range
    dtype: torch.dtype = torch.float32

    @property
    def shape(self) -> Shape:
        return max(self.added.stop, self.old.shape[0]), *self.old.shape[1:]

    def read(self, box: Box) -> torch.Tensor:
        values = self.old.read(box).float()
        added = Box((self.added.start, *box.offset[1:]), (len(self.added), *box.size[1:]))
        if part := box.overlap(added):
            values[part.within(box)] = self._mean[part.within(Box.whole(self.shape))[1:]]
        return values

    @functools.cached_property
    def _mean(self) -> torch.Tensor:
        bands = Box.whole((self.added.start, *self.old.shape[1:])).bands()
        sums = [self.old.read(band).sum(0, dtype=torch.float64) for band in bands]
        return (torch.stack(sums).sum(0) / self.added.start).float()
