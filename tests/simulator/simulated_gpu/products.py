"""The values of cuBLAS's products, from pointers and descriptors alone. The layouts are those of its manual."""

import ctypes
import math
from ctypes import c_double, c_int64, c_void_p

import torch

from simulated_gpu.memory import view
from simulated_gpu.native import callback

# cudaDataType, cublasLtMatmulMatrixScale_t and cublasLtEpilogue_t
TYPES = {
    0: torch.float32,
    1: torch.float64,
    2: torch.float16,
    14: torch.bfloat16,
    28: torch.float8_e4m3fn,
    29: torch.float8_e5m2,
}
SCALAR, VEC32_UE8M0, OUTER_VEC, VEC128, BLK128X128 = 0, 2, 3, 4, 5
NO_EPILOGUE, BIAS, BIAS_GRAD_OF_A, BIAS_GRAD_OF_B = 1, 4, 256, 512


class Matrix(ctypes.Structure):
    """As in native/cublas.cpp."""

    _fields_ = (
        ("data", c_void_p),
        ("type", c_int64),
        ("rows", c_int64),
        ("cols", c_int64),
        ("leading", c_int64),
        ("transposed", c_int64),
        ("batch_stride", c_int64),
        ("scale", c_void_p),
        ("scale_mode", c_int64),
    )

    def tensor(self, batches, writes=False):
        """[batches, height, width], as the product uses it."""
        shape, strides = (batches, self.rows, self.cols), (self.batch_stride, 1, self.leading)
        stored = view(self.data, TYPES[self.type], shape, strides, writes)
        return stored.mT if self.transposed else stored


class Product(ctypes.Structure):
    _fields_ = (
        ("a", Matrix),
        ("b", Matrix),
        ("c", Matrix),
        ("d", Matrix),
        ("alpha", c_double),
        ("beta", c_double),
        ("batches", c_int64),
        ("epilogue", c_int64),
        ("bias", c_void_p),
        ("bias_type", c_int64),
    )


@callback(ctypes.POINTER(Product))
def multiply(pointer):
    product = pointer.contents
    batches, bias_type = product.batches, TYPES[product.bias_type]
    a = scaled(product.a.tensor(batches), product.a)
    b = scaled(product.b.tensor(batches).mT, product.b)
    # Transposed, so that it lies in memory as the column-major result does.
    total = (b @ a.mT).mT.mul_(product.alpha)
    if product.beta:
        total.add_(product.c.tensor(batches), alpha=product.beta)
    if product.epilogue == BIAS:
        total += view(product.bias, bias_type, (product.d.rows, 1))
    elif product.epilogue in (BIAS_GRAD_OF_A, BIAS_GRAD_OF_B):
        sums = (a if product.epilogue == BIAS_GRAD_OF_A else b).sum((0, 2))
        view(product.bias, bias_type, sums.shape, writes=True).copy_(sums)
    elif product.epilogue != NO_EPILOGUE:
        raise NotImplementedError(f"cuBLASLt's epilogue {product.epilogue} is not simulated")
    product.d.tensor(batches, writes=True).copy_(total)


def scaled(codes, matrix):
    """The values of [batches, outer, k]."""
    values = widened(codes)
    if matrix.scale is None:
        return values
    return values * scales_of(matrix.scale, matrix.scale_mode, *codes.shape[1:])


def widened(x):
    if x.itemsize == 1:  # by a table, which is many times faster than torch's conversion
        table = torch.arange(256, dtype=torch.uint8, device="cpu").view(x.dtype).float()
        if x.stride(-1) != 1:
            return table.index_select(0, x.mT.view(torch.uint8).flatten().int()).view(x.mT.shape).mT
        return table.index_select(0, x.view(torch.uint8).flatten().int()).view(x.shape)
    return x if x.dtype == torch.float64 else x.float()


def scales_of(pointer, mode, outer, k):
    """A scale for each value of [outer, k], or what broadcasts to that."""
    if mode == SCALAR:
        return view(pointer, torch.float32, (1, 1))
    if mode == OUTER_VEC:
        return view(pointer, torch.float32, (outer, 1))
    if mode == VEC32_UE8M0:
        return microscales(view(pointer, torch.uint8, (tiles(outer) * tiles(k) * 512,)), outer, k)
    if mode == VEC128:  # the outer dimension is the faster
        blocks = view(pointer, torch.float32, (outer, tiles(k)), (1, round_up(outer, 4)))
        return blocks.repeat_interleave(128, 1)[:, :k]
    assert mode == BLK128X128
    blocks = view(pointer, torch.float32, (tiles(outer), tiles(k)), (round_up(tiles(k), 4), 1))
    return blocks.repeat_interleave(128, 0).repeat_interleave(128, 1)[:outer, :k]


def microscales(packed, outer, k):
    """A tile has 128 rows of 4 scales. Its byte for a row and a column is row % 32 * 16 + row // 32 * 4 + column."""
    by_tile = packed.reshape(-1).view(torch.uint8).view(tiles(outer), tiles(k), 32, 4, 4)
    exponents = by_tile.permute(0, 3, 2, 1, 4).reshape(tiles(outer) * 128, -1)
    return exponents.view(torch.float8_e8m0fnu).float().repeat_interleave(32, 1)[:outer, :k]


def tiles(size):
    return math.ceil(size / 128)


def round_up(size, multiple):
    return math.ceil(size / multiple) * multiple
