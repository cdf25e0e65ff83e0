"""Casts and scale layouts by ml_dtypes and NumPy, which share no code with the kernels or the reference."""

import numpy as np
import pytest
import torch

from fp8.formats import E4M3, E5M2
from tests.support.tensor_cores import packed_places

ml_dtypes = pytest.importorskip("ml_dtypes")
ORACLE = {E4M3: ml_dtypes.float8_e4m3fn, E5M2: ml_dtypes.float8_e5m2}
formats = pytest.mark.parametrize("format", [E4M3, E5M2], ids=str)


def codes(q):
    return q.data.cpu().view(torch.uint8).numpy()


def oracle_codes(x, scale, format):
    with np.errstate(all="ignore"):
        scaled = x.double().numpy() / scale
        scaled = np.where(np.isfinite(scaled), scaled.clip(-format.max, format.max), scaled)
        return scaled.astype(np.float32).astype(ORACLE[format]).view(np.uint8)


def assert_codes(q, expected, format):
    nan = np.isnan(expected.view(ORACLE[format]))
    np.testing.assert_array_equal(np.isnan(codes(q).view(ORACLE[format])), nan)
    np.testing.assert_array_equal(codes(q)[~nan], expected[~nan])


def assert_matches_oracle(q, x, format, block):
    height, width = (block[0], x.shape[1] if block[1] < 0 else block[1]) if block else x.shape
    magnitudes = x.double().abs().nan_to_num(0, 0).numpy()
    amax = np.maximum.reduceat(magnitudes, range(0, x.shape[0], height), 0)
    amax = np.maximum.reduceat(amax, range(0, x.shape[1], width), 1)
    scale = 2.0 ** np.ceil(np.log2(np.maximum(amax / format.max, 2.0**-126)))
    expanded = scale.repeat(height, 0).repeat(width, 1)[: x.shape[0], : x.shape[1]]
    if q.packed:
        expected = np.zeros(q.scale.numel(), np.uint8)
        expected[packed_places(*x.shape)] = expanded[:, ::32].astype(ml_dtypes.float8_e8m0fnu).view(np.uint8)
        np.testing.assert_array_equal(q.scale.cpu().numpy().ravel(), expected)
    else:
        np.testing.assert_array_equal(q.scale.cpu().numpy(), scale if block else scale[0, 0])
    assert_codes(q, oracle_codes(x, expanded, format), format)


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(256, 256)
