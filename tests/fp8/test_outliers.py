"""Outlier channels in the casts and in the library's linears, against ml_dtypes and FP64."""

import ml_dtypes
import pytest
import torch
from torch import nn

import fp8
from fp8.cast import normalized, quantize
from fp8.kernels.outliers import Outliers
from fp8.scaling import RECIPES
from tests.support.numerics import same_bits, snr_db

HOT = [5, 130, 131, 199]


def rounded(x):
    return torch.from_numpy(x.numpy().astype(ml_dtypes.float8_e4m3fn).astype("float32"))


def test_a_cast_appends_each_channels_residual_and_value():
    torch.manual_seed(0)
    x = torch.randn(7, 200)
    q = quantize(x, fp8.E4M3, outliers=Outliers(torch.tensor(HOT, dtype=torch.int32), residual_first=True))
    scaled = x / q.scale
    expected = torch.zeros(7, 256 + 128)
    expected[:, :200] = rounded(scaled)
    expected[:, 256:264:2] = rounded(scaled - rounded(scaled))[:, HOT]
    expected[:, 257:264:2] = rounded(scaled)[:, HOT]
    assert torch.equal(q.data.float(), expected)


def test_a_fused_cast_appends_those_of_the_values_that_it_computes():
    torch.manual_seed(0)
    x, gain = torch.randn(130, 200).bfloat16(), torch.randn(200).bfloat16()
    outliers = Outliers(torch.tensor(HOT, dtype=torch.int32), residual_first=True)
    values = quantize(normalized(x, gain, None, 1e-5), fp8.E4M3, (1, 128), outliers=outliers).dequantize()
    exact = nn.functional.rms_norm(x.double(), (200,), gain.double(), 1e-5)[:, HOT]
    assert snr_db(values[:, HOT], exact) < 35 and snr_db(values[:, HOT] + values[:, 256:264:2], exact) > 55


def with_hot_inputs(recipe):
    torch.manual_seed(0)
    model = fp8.convert(nn.Sequential(nn.Linear(200, 96)), recipe)
    x = torch.randn(4, 64, 200)
    x[..., HOT] *= 40
    return model, x


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_chosen_channels_spare_a_linears_output_most_of_its_error_and_change_no_gradient(recipe):
    def passes():
        leaf = x.clone().requires_grad_()
        y = model(leaf)
        return y, *torch.autograd.grad(y, [leaf, model[0].weight], upstream)

    model, x = with_hot_inputs(recipe)
    upstream = torch.randn(4, 64, 96)
    exact = nn.functional.linear(x.double(), model[0].weight.double(), model[0].bias.double())
    plain, *plain_gradients = passes()
    with torch.no_grad(), fp8.choosing_outlier_channels(model, 4) as chosen:
        model(x)
    assert chosen == {"0": HOT}
    y, *gradients = passes()
    assert snr_db(y, exact) > snr_db(plain, exact) + 12
    assert all(map(same_bits, gradients, plain_gradients))
    assert model.state_dict().keys() == {"0.weight", "0.bias"}
    fp8.set_outlier_channels(model, {})
    assert same_bits(passes()[0], plain)


def test_a_compiled_linear_has_them_too():
    model, x = with_hot_inputs("tensorwise")
    fp8.set_outlier_channels(model, {"0": HOT})
    assert same_bits(torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x))


def test_wrong_channels_are_refused():
    model, _ = with_hot_inputs("tensorwise")
    for channels in ([200], [-1], [3, 3]):
        with pytest.raises(ValueError, match="distinct, from 0 to 199"):
            fp8.set_outlier_channels(model, {"0": channels})
    with pytest.raises(ValueError, match=r"no fp8\.Linear named 'head'"):
        fp8.set_outlier_channels(model, {"head": [1]})
    with pytest.raises(RuntimeError, match=r"no fp8\.Linear ran"), fp8.choosing_outlier_channels(model):
        pass
