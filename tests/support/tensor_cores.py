"""Where Blackwell's tensor cores look for MXFP8's scales, by the formula in cuBLAS's manual."""

import numpy as np
import torch


def packed_places(rows, cols):
    """For each row and each run of 32 columns, the number of the byte with its scale."""
    r, c = np.indices((rows, -(-cols // 32)))
    return (r // 128 * -(-cols // 128) + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4


def microscaled(data, scale):
    """The float64 values of a [rows, k] operand."""
    exponents = scale.reshape(-1).view(torch.uint8)[torch.from_numpy(packed_places(*data.shape))]
    return data.double() * (2.0 ** (exponents.double() - 127)).repeat_interleave(32, 1)[:, : data.shape[1]]
