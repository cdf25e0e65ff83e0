"""Replayed functions against the same functions called plainly, as their arguments change."""

import pytest
import torch

from fp8.kernels import dispatch
from fp8.kernels.gradients import add_row_sums
from fp8.kernels.replay import replayed, replayed_steps


def whole_numbers(*shape, seed=0):
    """Their sums are exact in any order."""
    return torch.randint(-99, 99, shape, generator=torch.Generator().manual_seed(seed)).float()


def counted_sums():
    """A function that sums some rows into a new vector, or adds them to `total`, and the list of its real calls."""
    calls = []

    @replayed
    def sums(x, total=None, *, first=0):
        calls.append(first)
        out = x.new_empty(x.shape[1]) if total is None else total
        add_row_sums(out, total is None, x[first:])
        return out

    return sums, calls


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_function_is_recorded_and_run_once_for_each_form_of_call(native_device, mode):
    sums, calls = counted_sums()
    results = []
    with mode():
        for seed in range(3):
            for rows, first in ((9, 0), (9, 4), (5, 0)):
                x = whole_numbers(rows + 1, 40, seed=seed).to(native_device)[seed % 2 :][:rows]
                results.append((sums(x, first=first), x[first:].sum(0)))
    assert calls == [0, 0, 4, 4, 0, 0]
    assert all(torch.equal(got, expected) for got, expected in results)


def test_other_strides_and_dtypes_are_noticed(device):
    (sums, _), x = counted_sums(), whole_numbers(8, 8).to(device)
    for matrix in (x, x.T, x, x[:1].expand(8, 8)):
        assert torch.equal(sums(matrix), matrix.sum(0))
    with pytest.raises(ValueError, match="parts must be"):
        sums(x.half())
    sums(x, x.new_zeros(8))
    with pytest.raises(ValueError, match="total must be"):
        sums(x, x.new_zeros(7))


def test_an_argument_is_written_once_a_call_and_autograd_sees_it(device):
    (sums, _), x, total = counted_sums(), whole_numbers(3, 8).to(device), torch.zeros(8, device=device)
    sums(x, None)
    for count in (1, 2, 3):
        version = total._version
        assert sums(x, total) is total and total._version > version
        assert torch.equal(total, count * x.sum(0))


def test_a_function_that_also_computes_in_torch_does_so_once_a_call(native_device):
    @replayed
    def add_and_double(x, total):
        add_row_sums(total, False, x)
        total.mul_(2)

    x, total = whole_numbers(3, 8).to(native_device), torch.zeros(8, device=native_device)
    for _ in range(3):
        add_and_double(x, total)
    assert torch.equal(total, 14 * x.sum(0))


def test_one_tensor_in_two_places_is_not_taken_for_a_rule(native_device):
    @replayed
    def sums_of_the_first(a, b):
        add_row_sums(out := a.new_empty(8), True, a)
        return out

    a, b = (whole_numbers(3, 8, seed=seed).to(native_device) for seed in (0, 1))
    for pair in ((a, a), (a, b), (b, b), (b, a)):
        assert torch.equal(sums_of_the_first(*pair), pair[0].sum(0))


def test_a_kernel_that_is_turned_off_is_not_replayed(native_device, monkeypatch):
    (sums, _), x = counted_sums(), whole_numbers(3, 8).to(native_device)
    sums(x)
    monkeypatch.setattr(add_row_sums, "reference", lambda total, overwrite, parts: total.fill_(7))
    dispatch.turn_off(native_device, "add_row_sums")
    assert sums(x).tolist() == [7] * 8


def test_a_step_sees_what_its_caller_did_before_it(device):
    @replayed_steps
    def steps(x):
        inbox = x.new_empty(2, 8)
        add_row_sums(inbox[0], True, x)
        yield inbox
        add_row_sums(total := x.new_empty(8), True, inbox)
        add_row_sums(total, False, x[1:])
        yield total, None

    for seed in range(3):
        x = whole_numbers(3, 8, seed=seed).to(device)
        running = steps(x)
        next(running)[1] = seed
        total, nothing = next(running)
        assert torch.equal(total, x.sum(0) + seed + x[1:].sum(0)) and nothing is None
