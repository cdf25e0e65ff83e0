"""The calls that cuBLASLt would get, against a model of it.

The model takes every number, type and order of arguments from NVIDIA's headers, and knows only column-major matrices.
"""

import ctypes
import functools
import json
import sysconfig
from pathlib import Path

import pytest
import torch

from fp8 import sliced_gemm
from fp8.cast import quantize
from fp8.formats import E4M3, E5M2
from fp8.gemm import gemm
from fp8.grouped_gemm import Groups
from fp8.kernels import cublaslt, dispatch
from fp8.kernels.replay import replayed_steps
from fp8.kernels.selfcheck import sample
from fp8.matmuls import FP8Matmuls, Part
from fp8.recipes import as_recipe
from fp8.scaled_tensor import ScaledTensor
from fp8.target import GROUPED_GEMM, Target
from fp8.weights import ManagedParameter
from tests.support import cublaslt_header
from tests.support.tensor_cores import microscaled

HOPPER = Target(True, (9, 0), (2, 13), (12, 9))
HEADER = json.loads(cublaslt_header.RECORDING.read_text())
DTYPES = {
    "CUDA_R_32F": torch.float32,
    "CUDA_R_16F": torch.float16,
    "CUDA_R_16BF": torch.bfloat16,
    "CUDA_R_8F_E4M3": E4M3.dtype,
    "CUDA_R_8F_E5M2": E5M2.dtype,
}
# In bytes. All other types are pointers or handles.
SIZES = {
    "int8_t": 1,
    "int32_t": 4,
    "uint32_t": 4,
    "int": 4,
    "float": 4,
    "cublasStatus_t": 4,
    "cudaDataType_t": 4,
}
SIZES |= dict.fromkeys(HEADER["enums"], 4)


def size_of(kind):
    element, _, count = kind.rstrip("]").partition("[")
    if count:
        return int(count) * size_of(element)
    if kind in HEADER["structs"]:
        return sum(map(size_of, HEADER["structs"][kind].values()))  # these have no padding
    return SIZES.get(kind, 8)


def member(enum, number):
    return next(name for name, value in HEADER["enums"][enum].items() if value == number)


def dtype_of(number):
    return DTYPES[member("cudaDataType", number)]


def at(address, dtype, *shape):
    memory = (ctypes.c_char * (torch.Size(shape).numel() * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


class Model:
    """A handle is a number, from 1, for a dictionary of what it was made with and of its attributes."""

    def __init__(self, algorithms):
        self.objects = []
        self.algorithms = algorithms
        self.products = 0
        self.searches = 0
        self.operations = ["CUBLAS_OP_T", "CUBLAS_OP_N"]  # the only ones that Hopper has for FP8

    def __getattr__(self, function):
        return functools.partial(self.call, function)

    def call(self, function, *values):
        arguments = {}
        for (name, kind), value in zip(HEADER["functions"][function].items(), values, strict=True):
            assert isinstance(value, int) == (size_of(kind) == 4), (
                f"ctypes passes only an int in 4 bytes: {name}"
            )
            arguments[name] = value._obj if hasattr(value, "_obj") else getattr(value, "value", value)
        if function.endswith("Create"):
            self.objects.append(arguments)
            next(iter(arguments.values())).value = len(self.objects)
        elif function.endswith("SetAttribute"):
            self.set_attribute(
                next(iter(arguments.values())), HEADER["functions"][function]["attr"], arguments
            )
        elif function == "cublasLtMatmulAlgoGetHeuristic":
            self.search(**arguments)
        elif function == "cublasLtMatmul":
            self.multiply(**arguments)
        return 0

    def set_attribute(self, handle, enum, arguments):
        name = member(enum, arguments["attr"])
        assert (
            arguments["sizeInBytes"] == ctypes.sizeof(arguments["buf"]) == size_of(HEADER["attributes"][name])
        )
        field = name.split("_", 3)[3]  # after CUBLASLT_MATMUL_DESC_
        if "LAYOUT" in name:
            field = field.lower()  # as the arguments that made it
        self.objects[handle - 1][field] = arguments["buf"].value

    def search(self, preference, heuristicResultsArray, returnAlgoCount, requestedAlgoCount, **descriptors):
        self.searches += 1
        self.wishes = self.objects[preference - 1]
        self.searched = [descriptors[name] for name in ("operationDesc", "Adesc", "Bdesc", "Cdesc", "Ddesc")]
        assert [self.wishes[f"MIN_ALIGNMENT_{matrix}_BYTES"] for matrix in "ABCD"] == [16] * 4
        scheme = member("cublasLtReductionScheme_t", self.wishes["REDUCTION_SCHEME_MASK"])
        assert scheme == "CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE"
        assert ctypes.sizeof(heuristicResultsArray) == requestedAlgoCount * size_of(
            "cublasLtMatmulHeuristicResult_t"
        )
        assert next(iter(HEADER["structs"]["cublasLtMatmulHeuristicResult_t"])) == "algo"
        # What it is good for.
        ctypes.memmove(ctypes.addressof(heuristicResultsArray), bytes(self.searched), 5)
        returnAlgoCount.value = self.algorithms

    def matrix(self, address, handle):
        layout = self.objects[handle - 1]
        dtype = dtype_of(layout["type"])
        assert address % 16 == layout["ld"] * dtype.itemsize % 16 == 0
        return at(address, dtype, layout["cols"], layout["ld"])[:, : layout["rows"]].T

    def multiply(self, computeDesc, alpha, A, Adesc, B, Bdesc, beta, C, Cdesc, D, Ddesc, algo, **others):
        settings = self.objects[computeDesc - 1]
        assert bytes(algo).startswith(bytes([computeDesc, Adesc, Bdesc, Cdesc, Ddesc]))
        assert member("cublasComputeType_t", settings["computeType"]) == "CUBLAS_COMPUTE_32F"
        assert (
            dtype_of(settings["scaleType"]) == torch.float32 and type(alpha) is type(beta) is ctypes.c_float
        )
        operations = [member("cublasOperation_t", settings.get(f"TRANS{name}", 0)) for name in "AB"]
        assert operations == self.operations

        def scaled(x, name):
            """`x` is [k, outer]."""
            address = settings[f"{name}_SCALE_POINTER"]
            mode = member("cublasLtMatmulMatrixScale_t", settings.get(f"{name}_SCALE_MODE", 0))
            mode = mode.removeprefix("CUBLASLT_MATMUL_MATRIX_SCALE_")
            if mode == "VEC32_UE8M0":
                return microscaled(x.T, at(address, torch.uint8, -(-x.shape[1] // 128) * 4 * len(x))).T
            shapes = {
                "SCALAR_32F": (1, 1),
                "OUTER_VEC_32F": (1, x.shape[1]),
                "VEC128_32F": (len(x) // 128, x.shape[1]),
            }
            scales = at(address, torch.float32, *shapes[mode])
            return x.double() * scales.repeat_interleave(len(x) // len(scales), 0)

        first = self.matrix(A, Adesc)
        if operations[0] == "CUBLAS_OP_N":
            first = first.T
        assert first.dtype == E4M3.dtype
        product = alpha.value * scaled(first, "A").T @ scaled(self.matrix(B, Bdesc), "B")
        if beta.value:
            product += beta.value * self.matrix(C, Cdesc).double()
        if "EPILOGUE" in settings:
            assert member("cublasLtEpilogue_t", settings["EPILOGUE"]) == "CUBLASLT_EPILOGUE_BIAS"
            product += at(settings["BIAS_POINTER"], dtype_of(settings["BIAS_DATA_TYPE"]), len(product), 1)
        self.matrix(D, Ddesc).copy_(product)
        self.is_fast = settings.get("FAST_ACCUM", 0)
        self.workspace_bytes = others["workspaceSizeInBytes"]
        assert self.wishes["MAX_WORKSPACE_BYTES"] <= self.workspace_bytes
        self.products += 1


def test_the_recording_agrees_with_the_headers_that_are_installed():
    folders = [Path(sysconfig.get_path("platlib"), "nvidia"), Path("/usr/local/cuda/include")]
    paths = [
        next((path for folder in folders for path in folder.rglob(name)), None)
        for name in cublaslt_header.FILES
    ]
    if None in paths:
        pytest.skip("only a CUDA build of torch, or the CUDA toolkit, brings the headers")
    installed = cublaslt_header.read(paths)
    assert installed["structs"] == HEADER["structs"]
    for name, parameters in HEADER["functions"].items():
        assert list(map(size_of, installed["functions"][name].values())) == list(
            map(size_of, parameters.values())
        )
    for enum, numbers in installed["enums"].items():  # another release has other members
        assert all(HEADER["enums"][enum].get(name, number) == number for name, number in numbers.items())


def install(monkeypatch, algorithms):
    model = Model(algorithms)
    monkeypatch.setattr(cublaslt, "_library", lambda: model)
    monkeypatch.setattr(cublaslt, "_workspaces", {})
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(cublaslt, "_handle", lambda device: None)
    monkeypatch.setitem(gemm.__globals__, "_routes", {})
    monkeypatch.setattr(sliced_gemm, "_prepared", {})
    monkeypatch.setattr(dispatch, "replays", {})
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: None, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda gpu: 0, raising=False)
    return model


def operands(block):
    # Within FP16's range.
    dy = quantize(sample((48, 256), torch.float32, 1, special=False) / 256, E5M2, block)
    x = quantize(sample((80, 256), torch.float32, 2, special=False), E4M3, block)
    return dy, x, dy.dequantize().double() @ x.dequantize().double().T


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("block", [None, (1, -1), (1, 128)], ids=str)
def test_the_product_is_added_to_the_total(monkeypatch, block, dtype):
    model, (dy, x, exact) = install(monkeypatch, algorithms=1), operands(block)
    total = exact.flip(0).to(dtype)
    expected = (exact + total).to(dtype)
    gemm(dy, x, dtype, out=total, accumulate=True, target=HOPPER)
    assert model.products == 1
    torch.testing.assert_close(total, expected)


@pytest.mark.parametrize("biased", [False, True])
def test_a_product_overwrites_its_output_and_has_32_mib_of_workspace(monkeypatch, biased):
    model, (x, weight, exact) = install(monkeypatch, algorithms=1), operands(None)
    bias = exact[0].bfloat16() if biased else None
    out = torch.full((64, 80), torch.nan, dtype=torch.bfloat16)
    for fast, into in ((True, None), (False, out[16:]), (False, None)):
        got = gemm(x, weight, torch.bfloat16, bias, fast, out=into, target=HOPPER)
        torch.testing.assert_close(got, (exact + bias if biased else exact).bfloat16())
        assert (model.is_fast, model.workspace_bytes) == (fast, 32 * 2**20)
    assert model.products == 3 and out[:16].isnan().all() and not out[16:].isnan().any()


def test_a_shape_without_an_algorithm_is_added_afterwards(monkeypatch):
    model, (dy, x, exact) = install(monkeypatch, algorithms=0), operands(None)
    monkeypatch.setattr(
        torch, "_scaled_mm", lambda a, b, sa, sb, **options: (a.float() * sa) @ (b.float() * sb)
    )
    total = torch.zeros(48, 80)
    with pytest.warns(UserWarning, match="added after its GEMM: cuBLASLt has no algorithm") as caught:
        for _ in range(2):
            gemm(dy, x, torch.float32, out=total, accumulate=True, target=HOPPER)
    assert (len(caught), model.products) == (1, 0)
    assert (total - 2 * exact).norm() <= 1e-6 * exact.norm()


def test_an_mxfp8_product_is_added_to_the_total(monkeypatch):
    model = install(monkeypatch, algorithms=1)
    dy, x = (
        quantize(sample((rows, 256), torch.float32, rows, special=False), E4M3, (1, 32), packed=True)
        for rows in (96, 160)
    )
    exact = dy.dequantize().double() @ x.dequantize().double().T
    total = exact.flip(0).float()
    expected = (exact + total).float()
    gemm(dy, x, total.dtype, out=total, accumulate=True, target=HOPPER._replace(capability=(10, 0)))
    assert model.products == 1
    torch.testing.assert_close(total, expected)


def test_replayed_parts_fill_a_product_and_an_unaligned_bias_goes_through_torch(monkeypatch):
    model, through_torch = install(monkeypatch, algorithms=1), []

    def scaled_mm(a, b, a_scale, b_scale, bias, out, **options):
        through_torch.append(len(a))
        return out.copy_((a.double() * a_scale) @ (b.double() * b_scale) + bias)

    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    matmuls = FP8Matmuls(as_recipe("tensorwise"), HOPPER)
    for seed, first in enumerate((0, 8, 1, 0)):
        x = quantize(sample((48, 256), torch.float32, seed, special=False), E4M3)
        weight = sample((80, 256), torch.float32, 9 + seed, special=False)
        bias = sample((1, 88), torch.bfloat16, seed, special=False)[0, first : first + 80]
        out = matmuls.output(x, weight, bias, torch.bfloat16, False, Part(16, 48, 0, (48,)))
        assert matmuls.output(x, weight, bias, torch.bfloat16, False, Part(0, 16, 32, (48,)), out) is out
        exact = x.dequantize().double() @ quantize(weight, E4M3).dequantize().double().T + bias
        torch.testing.assert_close(out, exact.roll(-16, 0).bfloat16())
    assert (model.products, through_torch) == (6, [32, 16])


def test_a_product_that_is_refused_only_when_it_runs_goes_through_torch_between_steps(monkeypatch):
    model, (x, weight, exact) = install(monkeypatch, algorithms=1), operands(None)
    model.cublasLtMatmul = lambda *arguments: 15  # not supported
    monkeypatch.setattr(
        torch, "_scaled_mm", lambda a, b, sa, sb, **options: (a.float() * sa) @ (b.float() * sb)
    )

    @replayed_steps
    def steps(a, a_scale, b, b_scale):
        yield None
        yield gemm(ScaledTensor(a, a_scale), ScaledTensor(b, b_scale), torch.float32, target=HOPPER)

    with pytest.warns(UserWarning, match="goes through torch: cublasLtMatmul returned status 15"):
        for _ in range(3):
            _, product = steps(x.data, x.scale, weight.data, weight.scale)
            assert (product - exact).norm() <= 1e-6 * exact.norm()


def experts_products(ends):
    """Each of the three products beside its exact value, for experts that multiply one by one."""
    groups = Groups(ends, torch.tensor(ends), torch.float32, HOPPER.without(GROUPED_GEMM))
    shapes = (ends[-1], 64), (ends[-1], 48), (len(ends) * 48, 64)
    x, dy, weight = (quantize(sample(shape, torch.float32, 1, special=False), E4M3) for shape in shapes)
    x_t, dy_t, weight_t = (ScaledTensor(m.data.T.contiguous(), m.scale) for m in (x, dy, weight))
    total = torch.full(weight.shape, torch.nan)
    for overwrite in (True, False):
        groups.add_weight_grad(total, overwrite, dy_t, x_t)
    xs, dys = (m.dequantize().double().tensor_split(ends[:-1]) for m in (x, dy))
    parts = list(zip(xs, dys, weight.dequantize().double().split(48), strict=True))
    return [
        (groups.output(x, weight), torch.cat([x @ w.T for x, _, w in parts])),
        (groups.input_grad(dy, weight_t), torch.cat([dy @ w for _, dy, w in parts])),
        (total, 2 * torch.cat([dy.T @ x for x, dy, _ in parts])),
    ]


def test_experts_multiply_their_slices_in_place_and_share_algorithms(monkeypatch):
    model = install(monkeypatch, algorithms=1)
    for ends in ([80, 208, 304], [112, 192, 320]):  # each expert has from 65 to 128 tokens
        for got, exact in experts_products(ends):
            assert (got - exact).norm() <= 1e-6 * exact.norm()
    assert (model.products, model.searches) == (2 * 3 * 4, 4)


def test_slices_without_an_algorithm_are_copied(monkeypatch):
    model = install(monkeypatch, algorithms=0)
    monkeypatch.setattr(
        torch, "_scaled_mm", lambda a, b, sa, sb, **options: (a.float() * sa) @ (b.float() * sb)
    )
    with pytest.warns(UserWarning, match="cuBLASLt has no algorithm"):
        results = experts_products([80, 208, 304])
    assert model.products == 0
    for got, exact in results:
        assert (got - exact).norm() <= 1e-6 * exact.norm()


def test_blackwell_multiplies_by_a_weight_that_it_has_not_transposed(monkeypatch):
    model, blackwell = install(monkeypatch, algorithms=1), HOPPER._replace(capability=(10, 0))
    model.operations = ["CUBLAS_OP_N", "CUBLAS_OP_N"]
    weight = ManagedParameter(sample((256, 80), torch.float32, 2, special=False))
    weight.set_weight(cast := quantize(weight.detach(), E4M3))
    dy, matmuls = operands(None)[0], FP8Matmuls(as_recipe("tensorwise"), blackwell)
    exact = dy.dequantize().double() @ cast.dequantize().double()
    groups = Groups([48], torch.tensor([48]), torch.float32, blackwell)
    view = matmuls.weight_operand(weight, True, torch.float32, training=True)
    for got in (matmuls.input_grad(dy, weight, torch.float32, training=True), groups.input_grad(dy, view)):
        assert (got - exact).norm() <= 1e-6 * exact.norm()
    assert (model.products, matmuls.cached_bytes) == (2, 0)
