"""What Transformer Engine's kernels compute, for native/transformer_engine.cpp. The layouts are those of its headers.

Each function takes the tensors of the library's function of the same name, and then its numbers.
"""

import ctypes
from ctypes import POINTER, c_char_p, c_double, c_int, c_int64, c_size_t, c_void_p

import torch
from torch.nn.functional import pad

from simulated_gpu import norms
from simulated_gpu.memory import view
from simulated_gpu.native import callback, simulator
from simulated_gpu.products import round_up

# NVTEDType and NVTEScalingMode. The scales of MXFP8 are taken as bytes.
TYPES = {
    0: torch.uint8,
    4: torch.float32,
    5: torch.float16,
    6: torch.bfloat16,
    7: torch.float8_e4m3fn,
    8: torch.float8_e5m2,
    9: torch.uint8,
}
PER_TENSOR, MXFP8, BLOCKS_1D, BLOCKS_2D = range(4)


class Part(ctypes.Structure):
    """NVTEBasicTensor. It is false if it is absent."""

    _fields_ = (("pointer", c_void_p), ("type", c_int), ("sizes", c_size_t * 15), ("dims", c_size_t))

    def __bool__(self):
        return bool(self.pointer)

    @property
    def shape(self):
        return tuple(self.sizes[: self.dims])

    @property
    def dtype(self):
        return TYPES[self.type]

    def read(self):
        return view(self.pointer, self.dtype, self.shape)

    def write(self, values):
        view(self.pointer, self.dtype, self.shape, writes=True).copy_(values.reshape(self.shape))

    def write_corner(self, matrix):
        """Scales have padding."""
        view(self.pointer, self.dtype, self.shape, writes=True)[: len(matrix), : matrix.shape[1]] = matrix


class Tensor(ctypes.Structure):
    """`data` serves products along its rows, and `columnwise` those along its columns."""

    _fields_ = (
        ("scaling", c_int64),
        ("data", Part),
        ("columnwise", Part),
        ("scale", Part),
        ("amax", Part),
        ("scale_inv", Part),
        ("columnwise_scale_inv", Part),
        ("columnwise_amax", Part),
    )

    @property
    def dtype(self):
        return (self.data or self.columnwise).dtype

    def matrix(self):
        return self.data.read().reshape(-1, self.data.shape[-1]).float()


class Call(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("tensors", POINTER(Tensor)),
        ("tensor_count", c_size_t),
        ("numbers", POINTER(c_double)),
        ("number_count", c_size_t),
    )


def install(module):
    simulator.simulated_set_transformer_engine(compute)


@callback(POINTER(Call))
def compute(pointer):
    call = pointer.contents
    globals()[call.name.decode()](*call.tensors[: call.tensor_count], *call.numbers[: call.number_count])


# ---- Casts


def nvte_compute_amax_with_config(x, out, *config):
    out.amax.write(x.matrix().abs().max())


def nvte_compute_scale_from_amax(out, power_of_two, epsilon, compact):
    out.scale.write(scale_for(out.amax.read().clamp(min=epsilon), out.dtype, power_of_two))


def nvte_quantize_v2(x, out, power_of_two, epsilon, compact):
    store(out, x.matrix(), power_of_two, compact)


def nvte_quantize_dbias(x, out, sums, workspace):
    store(out, x.matrix())
    sums.data.write(x.matrix().sum(0))


def scale_for(amax, dtype, power_of_two):
    scale = torch.where(amax > 0, torch.finfo(dtype).max / amax, 1.0).clamp(max=2.0**127)
    return scale.log2().floor().exp2() if power_of_two else scale


def codes(values, dtype):
    return values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)


def store(out, values, power_of_two=True, compact=False):
    if out.scaling == PER_TENSOR:
        store_with_one_scale(out, values)
    elif out.scaling == MXFP8:
        store_microscaled(out, values)
    else:
        store_in_blocks(out, values, power_of_two, compact)


def store_with_one_scale(out, values):
    if out.amax:
        out.amax.write(torch.maximum(out.amax.read(), values.abs().max()))
    if out.dtype.itemsize == 1:
        scale = out.scale.read().view(())
        values = codes(values * scale, out.dtype)
        (out.scale_inv or out.columnwise_scale_inv).write(1 / scale)
    if out.data:
        out.data.write(values)
    if out.columnwise:
        out.columnwise.write(values.T)


def cast_in_blocks(values, height, width, dtype, power_of_two):
    """The codes, and for each block what they are to be multiplied by."""
    rows, cols = values.shape
    padded = pad(values, (0, -cols % width, 0, -rows % height))
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    scale = scale_for(blocks.abs().amax((1, 3), keepdim=True), dtype, power_of_two)
    return codes((blocks * scale).reshape(padded.shape)[:rows, :cols], dtype), 1 / scale[:, 0, :, 0]


def store_microscaled(out, values):
    """Neither the codes nor the scales of the columnwise form are transposed."""
    for data, scales, block in (
        (out.data, out.scale_inv, (1, 32)),
        (out.columnwise, out.columnwise_scale_inv, (32, 1)),
    ):
        if data:
            cast, inverse = cast_in_blocks(values, *block, out.dtype, power_of_two=True)
            data.write(cast)
            scales.write_corner(inverse.log2() + 127)


def store_in_blocks(out, values, power_of_two, compact):
    """The `compact` form is for an all-gather, and is transposed nowhere."""
    height = 128 if out.scaling == BLOCKS_2D else 1
    if out.data:
        cast, inverse = cast_in_blocks(values, height, 128, out.dtype, power_of_two)
        out.data.write(cast)
        out.scale_inv.write_corner(inverse.T if height == 1 and not compact else inverse)
    if out.columnwise:
        cast, inverse = cast_in_blocks(values.T, height, 128, out.dtype, power_of_two)
        out.columnwise.write(cast.T if compact else cast)
        out.columnwise_scale_inv.write_corner(inverse.T if height == 1 else inverse)


# ---- Layouts


def nvte_transpose(x, out):
    out.data.write(x.data.read().T)


def nvte_swap_first_dims(x, out):
    out.data.write(x.data.read().transpose(0, 1))


def nvte_swizzle_scaling_factors(x, out):
    """Into the tiles that `products.microscales` reads."""
    scales = x.scale_inv.read() if x.scale_inv else x.columnwise_scale_inv.read().T
    assert scales.shape == (round_up(len(scales), 128), round_up(scales.shape[1], 4))
    tiles = scales.unflatten(1, (-1, 4)).unflatten(0, (-1, 4, 32)).permute(0, 3, 2, 1, 4)
    (out.scale_inv or out.columnwise_scale_inv).write(tiles)


# ---- Norms


def nvte_layernorm_fwd(x, gain, shift, out, mean, rstd, workspace, eps, multiprocessors, zero_centered):
    y, means, rstds = norms.forward(
        x.matrix(), gain.matrix() + zero_centered, shift.matrix(), eps, centered=True
    )
    store(out, y)
    mean.data.write(means)
    rstd.data.write(rstds)


def nvte_rmsnorm_fwd(x, gain, out, rstd, workspace, eps, multiprocessors, zero_centered):
    y, _, rstds = norms.forward(x.matrix(), gain.matrix() + zero_centered, None, eps, centered=False)
    store(out, y)
    rstd.data.write(rstds)


def nvte_layernorm_bwd(
    dy, x, mean, rstd, gain, dx, d_gain, d_shift, workspace, multiprocessors, zero_centered
):
    gradients = norms.backward(
        dy.matrix(), x.matrix(), gain.matrix() + zero_centered, mean.matrix(), rstd.matrix()
    )
    for out, gradient in zip((dx, d_gain, d_shift), gradients, strict=True):
        out.data.write(gradient)


def nvte_rmsnorm_bwd(dy, x, rstd, gain, dx, d_gain, workspace, multiprocessors, zero_centered):
    gradients = norms.backward(dy.matrix(), x.matrix(), gain.matrix() + zero_centered, None, rstd.matrix())
    dx.data.write(gradients[0])
    d_gain.data.write(gradients[1])


# ---- Rotary positions


def nvte_fused_rope_forward(x, edges, angles, starts, out, *numbers, direction=1):
    layout, interleaved, cp_size, _, *sizes = map(int, numbers)
    shape, turned, strides = sizes[:4], sizes[4], sizes[5:]
    assert (layout, interleaved, cp_size, bool(starts.data)) == (0, 0, 1, False), (
        "only [s, b, h, d], in halves"
    )
    values = view(x.data.pointer, x.data.dtype, shape, strides).float().clone()
    angle = direction * view(angles.data.pointer, torch.float32, (shape[0], 1, 1, turned))
    first, second = values[..., :turned].chunk(2, -1)
    values[..., :turned] = values[..., :turned] * angle.cos() + torch.cat([-second, first], -1) * angle.sin()
    out.data.write(values)


def nvte_fused_rope_backward(*arguments):
    nvte_fused_rope_forward(*arguments, direction=-1)
