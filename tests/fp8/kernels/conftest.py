import os

import pytest
import torch

from fp8.kernels.dispatch import native_variants, using

# test_cuda_emulator.py sets this, with FP8_KERNELS_LIBRARY, to run these tests on the emulated CUDA kernels.
if os.environ.get("FP8_TEST_EMULATOR"):
    NATIVE = [("cpu", "cuda")]
    EVERY = NATIVE
else:
    NATIVE = [("cpu", variant) for variant in native_variants("cpu")]
    NATIVE += [("cuda", "cuda")] if torch.cuda.is_available() else []
    EVERY = [("cpu", "reference"), *NATIVE]


@pytest.fixture(autouse=True)
def one_thread():
    """On small tensors and a busy machine, torch's threads mostly wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=EVERY, ids="-".join)
def device(request):
    """A device, once for each set of kernels that this machine can run on it."""
    with using(*request.param):
        yield torch.device(request.param[0])


@pytest.fixture(params=NATIVE, ids="-".join)
def native_device(request):
    with using(*request.param):
        yield torch.device(request.param[0])
