"""What the fork server imports once, so that each new rank starts in milliseconds."""

import os

os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

from megatron.trainer.support.imports import heavy_imports

with heavy_imports():
    import megatron.core.transformer.multi_token_prediction
    import pytest  # noqa: F401

    import megatron.trainer.engine.stepping
    import megatron.trainer.training.loop  # noqa: F401
