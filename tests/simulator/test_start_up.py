"""What the driver and NCCL have been told by the time that they read it."""

import pytest

from tests.simulator.running import TORCHRUN, output_of
from tests.support.training import SP, TINY, TP2

# Not a function of this module, since importing that imports torch.
TRAIN = """
import sys
from megatron.trainer.entry import pretrain_gpt
from simulated_gpu.counts import counts, max_connections

pretrain_gpt(sys.argv[1:])
print(f"connections: {max_connections()}, urgent: {counts().transfer_priority < 0}")
"""


@pytest.mark.parametrize(
    ("gpu", "connections"), [("H100", "1"), pytest.param("B200", None, marks=pytest.mark.slow)]
)
def test_tp_gets_one_queue_before_blackwell_and_nccl_high_priority(tmp_path, gpu, connections):
    (tmp_path / "train.py").write_text(TRAIN)
    flags = f"{TINY} {TP2} {SP} --bf16 --num-layers 1 --train-iters 1".split()
    output = output_of(*TORCHRUN, 2, tmp_path / "train.py", *flags, gpu=gpu, gpus=2)
    assert output.count(f"connections: {connections}, urgent: True") == 2
