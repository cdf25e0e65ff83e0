"""Our side of `--transformer-impl transformer_engine`, with stand-ins for NVIDIA's layers, which need a GPU."""

import shlex
from importlib import util

import pytest
import torch.distributed as dist

from megatron.trainer.arguments.parsing import parse_run
from megatron.trainer.support.errors import UserError
from tests.fp8.mcore import te_stand_in
from tests.support.ranks import run_ranks
from tests.support.training import INTERLEAVED, PP2, SP, TINY, TP2, train, whole_tensors

TE = "--transformer-impl transformer_engine"
LLAMA = "--swiglu --ffn-hidden-size 96 --normalization RMSNorm --disable-bias-linear --reset-attention-mask"


def on_rank(flags, family):
    from megatron.trainer.cluster import ranks
    from megatron.trainer.cluster.signals import StopRequests
    from megatron.trainer.data.tokenizers import build_tokenizer
    from megatron.trainer.plan.stages import Stage
    from megatron.trainer.training.loop import Trainer

    config = parse_run(shlex.split(f"{TINY} --train-iters 3 {flags}"), family, dist.get_world_size())
    if config.precision.uses_te:
        te_stand_in.install()
    with ranks.join(config) as rank:
        trainer = Trainer(config, rank, build_tokenizer(config.tokenizer), StopRequests(config, 0))
        trainer.run()
        engine = trainer.engine
        planned = Stage(config, engine.vocab_size, rank.links.pp.rank).state_bytes()[rank.links.dp.rank]
        assert engine.state.nbytes == planned
        grads = whole_tensors(engine, lambda state: state.read_grad(state.owns))
        return {**grads, "lm_loss": trainer.console.last_row["lm_loss"]}


def last_step(flags, world=1, family="gpt"):
    """The loss and every gradient, by name, of the third step."""
    return run_ranks(world, on_rank, flags, family)[0]


@pytest.mark.parametrize(
    ("family", "model", "world", "layout"),
    [
        (
            "gpt",
            "",
            4,
            f"{TP2} {SP} --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather",
        ),
        ("gpt", LLAMA, 4, f"{TP2} {INTERLEAVED}"),
        ("bert", "", 2, f"{TP2} {SP}"),
    ],
)
def test_names_initial_weights_and_gradients_are_those_of_our_layers(family, model, world, layout):
    # The FP8 flag turns on the stand-ins' cache of weights, which must be renewed after every update.
    theirs = last_step(f"{model} {layout} {TE} --fp8-format hybrid", world, family)
    ours = last_step(model, 1, family)
    assert theirs.keys() == ours.keys()
    assert theirs.pop("lm_loss") == pytest.approx(ours.pop("lm_loss"), rel=1e-5)
    for name, gradient in ours.items():
        assert (theirs[name] - gradient).norm() <= 1e-3 * gradient.norm(), name


def test_o2_with_fp8_links_trains_and_its_checkpoint_resumes_in_our_layers(tmp_path):
    theirs = last_step(f"{PP2} {TE} --fp8-opt-level O2 --save {tmp_path}", 4)
    reference = train("--train-iters 4").losses
    assert theirs["lm_loss"] == pytest.approx(reference[2], rel=0.01)
    resumed = train(f"--train-iters 4 --fp8-opt-level O2 --load {tmp_path}")
    assert resumed.losses == pytest.approx(reference[3:], rel=0.002)


def test_sizes_that_its_gemms_cannot_take_are_refused():
    with pytest.raises(UserError, match=r"multiples of 16.*--seq-length x --micro-batch-size is 34"):
        last_step(f"{TE} --fp8-format hybrid --seq-length 17")


@pytest.mark.parametrize(
    "flags",
    [
        "--fp8-opt-level O3",
        "--fp8-param-gather",
        "--fp8-comm tp",
        "--fp8-recipe rowwise",
        "--fp8-recipe delayed",
        "--main-grads-dtype fp8",
    ],
)
def test_what_cannot_work_is_refused_by_name(flags):
    with pytest.raises(UserError, match=f"{TE} cannot be used with {flags}"):
        parse_run(shlex.split(f"{TINY} {TE} --fp8-format hybrid {flags}"), "gpt", 1)


@pytest.mark.skipif(
    util.find_spec("transformer_engine") is not None, reason="Transformer Engine is installed"
)
def test_without_transformer_engine_the_flag_says_so():
    with pytest.raises(
        UserError, match=r"Transformer Engine, which is not installed.*--transformer-impl local"
    ):
        train(TE)
