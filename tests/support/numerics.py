import torch


def snr_db(actual, exact):
    actual, exact = actual.detach().double(), exact.detach().double()
    return (10 * torch.log10(exact.square().sum() / (actual - exact).square().sum())).item()


def same_bits(a, b):
    as_bytes = [x.detach().contiguous().view(-1).view(torch.uint8) for x in (a, b)]
    return a.dtype == b.dtype and a.shape == b.shape and torch.equal(*as_bytes)


def assert_same_direction(actual, exact, cosine=0.98, norm=0.05):
    """Every tensor of `actual` points where its namesake does, and is as long."""
    assert actual.keys() == exact.keys()
    for name, reference in exact.items():
        a, b = actual[name].double().flatten(), reference.double().flatten()
        found, ratio = a @ b / (a.norm() * b.norm()), a.norm() / b.norm()
        assert found >= cosine, f"{name} has a cosine of {found:.4f} with its reference"
        assert abs(ratio - 1) <= norm, f"{name} has {ratio:.4f} times its reference's norm"
