"""A resumed run goes on as if it had never stopped, under its own layout or another."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatron.trainer.checkpoint.live_state import convert_adam_moments
from megatron.trainer.support.errors import UserError
from tests.support.ranks import run_ranks
from tests.support.training import (
    INTERLEAVED,
    PP2,
    PP4,
    TINY,
    TP2,
    call_with_trainer,
    train,
    with_trainer,
)
from tests.trainer.checkpoint.helpers import (
    DROPOUT,
    LLAMA,
    NO_MODEL,
    O3_DELAYED,
    SHORT,
    TP2_PP2,
    assert_same_bits,
    opened,
    tensors_in,
)

O3 = "--fp8-opt-level O3"
DELAYED = "--fp8-recipe delayed --fp8-amax-history-len 4"
SHARDED = "--use-distributed-optimizer"
PRECISIONS = ["", "--bf16"] + [
    f"--fp8-opt-level {level} --fp8-recipe {recipe}"
    for level in ("O1", "O2", "O3")
    for recipe in ("tensorwise", "delayed", "rowwise", "blockwise", "mxfp8")
    if (level, recipe) != ("O3", "rowwise")
]


def assert_resumes_exactly(whole, flags, world, family, folder, step):
    resumed = train(f"{flags} --load {whole.folder} --ckpt-step {step} --save {folder}", world, family)
    for column in ("lm_loss", "grad_norm", "lr", "consumed_samples"):
        assert resumed.column(column) == whole.run.column(column)[step:]
    assert_same_bits(tensors_in(folder), tensors_in(whole.folder))


@pytest.mark.parametrize(
    ("flags", "world", "family"),
    [
        (f"{O3_DELAYED} {TP2_PP2}", 4, "gpt"),
        pytest.param(
            f"{O3} --fp8-recipe blockwise --hidden-size 128 --num-layers 2 --async-save",
            2,
            "gpt",
            marks=pytest.mark.slow,
        ),
        (f"{O3} --fp8-recipe mxfp8 --hidden-size 128 --num-layers 2 --async-save", 2, "gpt"),
        (
            f"--fp8-opt-level O2 {DELAYED} {SHARDED} {TP2} {LLAMA} --num-layers 2 --ckpt-format torch --async-save",
            4,
            "gpt",
        ),
        (f"--fp8-opt-level O1 {INTERLEAVED} --ckpt-format torch", 2, "gpt"),
        (f"{O3} {TP2_PP2} --num-layers 2", 4, "bert"),
    ],
)
def test_half_a_run_and_its_rest_equal_the_whole(saved, tmp_path, flags, world, family):
    flags = f"{flags} {DROPOUT} {SHORT}"
    assert_resumes_exactly(saved(flags, world, family), flags, world, family, tmp_path, 3)


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "world"), [(TP2_PP2, 4), (SHARDED, 2)])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_every_level_and_recipe_resumes_exactly(saved, tmp_path, precision, layout, world):
    length = "--num-layers 2 --global-batch-size 4 --train-iters 6 --save-interval 3"
    flags = f"{precision} {layout} {DROPOUT} {length}"
    assert_resumes_exactly(saved(flags, world), flags, world, "gpt", tmp_path, 3)


def count_draws(flags):
    from megatron.trainer.engine import initialization

    with mock.patch.object(initialization, "_draw") as draw:
        call_with_trainer(repr, f"{TINY} {flags}".split(), "gpt")
    return draw.call_count


def test_weights_that_a_checkpoint_replaces_are_not_drawn(tmp_path):
    restartable = f"--train-iters 1 --save {tmp_path} --load {tmp_path}"
    assert run_ranks(1, count_draws, restartable)[0] > 0
    train(restartable)
    for flags in (restartable, f"--pretrained-checkpoint {tmp_path}"):
        assert run_ranks(1, count_draws, flags) == [0]


def test_twenty_steps_equal_ten_and_ten_in_one_folder_and_one_metrics_file(tmp_path):
    flags = f"--fp8-opt-level O1 {DELAYED} {DROPOUT} --num-layers 2 --train-iters 20 --lr-decay-style cosine"
    flags += " --micro-batch-size 4"
    whole = train(flags)
    job = f"{flags} --save {tmp_path} --load {tmp_path} --exit-interval 10 --metrics-file {tmp_path}/m.jsonl"
    first, second = train(job), train(job)
    assert "starting from scratch" in first.output
    assert (first.losses, second.losses) == (whole.losses[:10], whole.losses)


def largest_gap(run, reference, relative=False):
    start = run.column("iteration")[0] - 1
    pairs = zip(run.losses, reference.losses[start:], strict=True)
    return max(abs(ours - theirs) / (theirs if relative else 1) for ours, theirs in pairs)


@pytest.mark.parametrize(
    ("family", "layout", "world"),
    [
        ("gpt", "", 1),
        ("gpt", PP4, 4),
        ("gpt", INTERLEAVED, 2),
        ("gpt", f"{PP2} --decoder-first-pipeline-num-layers 1 {SHARDED}", 4),
        ("bert", SHARDED, 2),
    ],
)
def test_another_layout_continues_the_fp32_losses(saved, family, layout, world):
    whole = saved(f"{TP2_PP2} {SHORT}", 4, family)
    run = train(f"{layout} {SHORT} --load {whole.folder} --ckpt-step 3", world, family)
    assert run.column("iteration") == [4, 5, 6]
    assert largest_gap(run, whole.run) < 1e-4
    assert "was saved at TP2 x PP2 x DP1" in run.output


def test_those_losses_need_the_moments(saved):
    whole = saved(f"{TP2_PP2} {SHORT}", 4)
    run = train(f"{SHORT} --load {whole.folder} --ckpt-step 3 --no-load-optim")
    assert run.losses[0] == pytest.approx(whole.run.losses[3], abs=1e-5)
    assert largest_gap(run, whole.run) > 1e-3


def test_another_layout_continues_the_o3_losses_but_only_with_the_moments(saved):
    flags = f"{O3} --lr 5e-3 --micro-batch-size 4 --num-layers 2"
    whole = saved(f"{flags} {TP2_PP2}", 4)
    flags += f" --load {whole.folder} --ckpt-step 5"
    assert largest_gap(train(flags, 2), whole.run, relative=True) < 0.005
    assert largest_gap(train(f"{flags} --no-load-optim", 2), whole.run, relative=True) > 0.005


def test_bf16_resumes_in_fp8_and_back_with_a_notice_and_no_jump(saved, tmp_path):
    whole = saved("--bf16")
    middle = train(f"{O3_DELAYED} --load {whole.folder} --ckpt-step 5 --save {tmp_path} --exit-interval 7")
    last = train(f"--bf16 --load {tmp_path}")
    assert "saved in BF16; its state is converted for BF16, level O3" in middle.output
    assert "its state is converted for BF16\n" in last.output
    assert middle.losses + last.losses == pytest.approx(whole.run.losses[5:], rel=0.005)


def test_converted_moments_keep_adams_step_over_eight_orders_of_magnitude():
    second = torch.cat([torch.logspace(-16, 0, 1000), torch.zeros(1)])
    first = second.sqrt() * torch.linspace(0.1, 3, 1001)
    ratio, compact = convert_adam_moments(first, second)
    assert ratio[-1].float() == 0
    back, _ = convert_adam_moments(ratio, compact)
    torch.testing.assert_close(back, first, rtol=2**-4, atol=0)


def _histories(trainer):
    return {name: history.clone() for name, history in trainer.engine.state.amax_histories().items()}


@pytest.mark.parametrize("length", [2, 6])
def test_amax_histories_survive_another_layout_and_length(saved, length):
    folder = saved(f"{O3_DELAYED} {TP2_PP2} {DROPOUT} {SHORT}", 4).folder
    (loaded,) = with_trainer(
        _histories, f"{O3_DELAYED} {SHORT} --fp8-amax-history-len {length} --load {folder}"
    )
    stored = tensors_in(folder)
    assert len(loaded) == 16
    for name, history in loaded.items():
        assert history[:, :4].all() and not history[:, 4:].any()
        assert torch.equal(history[:, :4], stored[f"fp8.amax_history.{name}"][:, :length])


def _embeddings_after_training(trainer):
    trainer.run()
    blocks = [block for block in trainer.engine.state.blocks() if "word_embeddings" in block.name]
    return trainer.progress.iteration, torch.cat([block.master for block in blocks])


def test_tied_copies_stay_identical_after_going_from_one_stage_to_two(saved):
    folder = saved().folder
    (steps, first), (_, last) = with_trainer(
        _embeddings_after_training, f"{PP2} --load {folder} --ckpt-step 5", 2
    )
    assert steps == 10 and torch.equal(first, last)
    assert not torch.equal(first, tensors_in(folder, 5)["embedding.word_embeddings.weight"])


def test_a_scheduler_override_applies_at_once_and_is_needed(saved):
    flags = f"--load {saved().folder} --ckpt-step 5 --lr 5e-4"
    assert train(f"{flags} --override-opt_param-scheduler").column("lr") == [5e-4] * 5
    with pytest.raises(UserError, match="--override-opt_param-scheduler"):
        train(flags)


def test_a_longer_run_goes_on_with_unseen_data_and_another_sequence_length_warns(saved):
    folder = saved().folder
    longer = train(f"--load {folder} --train-iters 12")
    assert longer.losses == train("--train-iters 12").losses[10:]
    assert "warning" not in longer.output.lower()
    shorter = train(f"--load {folder} --train-iters 11 --seq-length 16 --max-position-embeddings 32")
    assert "may repeat or miss text" in shorter.output


def test_no_load_rng_takes_the_new_seed(saved):
    flags = f"--load {saved().folder} --ckpt-step 5 {DROPOUT} --seed 7 --exit-interval 6 --no-save"
    assert train(flags).losses != train(f"{flags} --no-load-rng").losses


def test_a_checkpoint_without_moments_is_a_third_of_the_size_and_says_so(saved):
    folder = saved("--no-save-optim").folder
    weights = {name: x for name, x in tensors_in(saved().folder).items() if not name.startswith("optimizer")}
    assert_same_bits(tensors_in(folder), weights)
    assert "has no moments" in train(f"--load {folder} --ckpt-step 5").output


def test_fine_tuning_takes_the_weights_and_starts_at_zero(saved):
    whole = saved()
    run = train(f"--load {whole.folder} --finetune --lr 1e-4 --train-iters 2")
    assert run.column("iteration") == [1, 2] and run.column("lr") == [1e-4] * 2
    assert run.losses[0] < whole.run.losses[0] - 0.1


def test_a_pretrained_checkpoint_is_used_only_until_the_run_has_its_own(saved, tmp_path):
    start = f"--pretrained-checkpoint {saved(LLAMA).folder} --use-checkpoint-args --train-iters 4"
    job = f"{start} --load {tmp_path}/run --save {tmp_path}/run --exit-interval 2"
    first, second = train(job, base=NO_MODEL), train(job, base=NO_MODEL)
    assert "loaded the weights" in first.output and "resumed from" in second.output
    assert first.losses + second.losses == train(start, base=NO_MODEL).losses
    assert opened(tmp_path / "run").described().model == opened(saved(LLAMA).folder).described().model


def test_fine_tuning_may_change_the_rotary_base_but_a_resume_may_not(saved):
    flags = f"{LLAMA} --load {saved(LLAMA).folder} --rotary-base 500000 --train-iters 1"
    assert "--rotary-base is 500000, and was 10000" in train(f"{flags} --finetune").output
    with pytest.raises(UserError, match="--rotary-base"):
        train(flags)


def _bytes_read_while_loading(trainer):
    from megatron.trainer.checkpoint import live_state

    def total():
        with open("/proc/self/io") as file:
            return int(file.readline().split()[1])

    checkpoint, blocks = opened(trainer.config.checkpoint.load), trainer.engine.state.blocks()
    before = total()
    live_state.load_weights(checkpoint.tensors, blocks, 512, checkpoint.directory)
    live_state.load_moments(checkpoint, trainer.engine.state.moment_blocks())
    read = total() - before
    dist.barrier()
    return read / sum(12 * math.prod(block.master.shape) for block in blocks)


def test_a_rank_reads_only_its_own_part(saved):
    flags = "--hidden-size 512 --num-layers 1 --train-iters 1 --global-batch-size 4 --vocab-size 511"
    load = f"{flags} {TP2} {SHARDED} --load {saved(flags).folder}"
    shares = with_trainer(_bytes_read_while_loading, load, 4)
    assert min(shares) >= 1 and max(shares) < 1.05
