"""Flags over a stored run. A manifest alone stands for the checkpoint here, so nothing is trained."""

import dataclasses
import os
import shlex
import typing

import pytest

from megatron.trainer.arguments.parsing import parse_flags, parse_run
from megatron.trainer.config.flags import Scope
from megatron.trainer.config.progress import Resumed, starting_point
from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.config.schedule import Curve
from megatron.trainer.config.settings import SETTINGS, names_in, settings_to_store
from megatron.trainer.storage.manifest import Description, read_manifest, write_manifest
from megatron.trainer.storage.schema import Layout
from megatron.trainer.support.errors import UserError
from tests.support.training import PP2, PP4, SP, TINY, TP2
from tests.trainer.checkpoint.helpers import LLAMA, command
from tests.trainer.data.test_datasets import counting, write

COSINE = "--lr-decay-style cosine --min-lr 1e-5"
OVERRIDE, KEEP = "--override-opt_param-scheduler", "--use-checkpoint-opt_param-scheduler"


class Run:
    """The folder of a run that is said to have trained."""

    def __init__(self, folder):
        self.folder, self.resumed = folder, None

    def start(self, flags="", world=1, steps=5, base=TINY, **changes):
        return self.save(parse_run(shlex.split(f"{base} {flags}"), "gpt", world), steps, **changes)

    def resume(self, flags="", world=1, base=""):
        return parse_run(shlex.split(f"{base} --load {self.folder} {flags}"), "gpt", world)

    def save(self, config, steps=1, **changes):
        progress = starting_point(config, self.resumed, print)
        phase = {"iteration": progress.iteration, "sample": progress.consumed_samples, "flags": config.flat()}
        progress.data_phases = [*progress.data_phases, phase | {"sources": []}]
        progress.consumed_samples += config.training.samples_in(steps, progress.consumed_samples)
        progress.iteration += steps
        self.resumed = Resumed(progress, config.flat())
        description = Description(
            model=config.model,
            vocab_size=301,
            layout=Layout.of(config.parallel, config.model, config.data_parallel_size),
            tokenizer=dataclasses.asdict(config.tokenizer),
            progress=dataclasses.asdict(progress),
            arguments=config.flat(),
            settings=settings_to_store(config),
            data_folder=config.data_folder or os.getcwd(),
            overruled=dict(config.overruled),
            tuning=config.tuning,
        )
        self.directory = self.folder / f"iter_{progress.iteration:07d}"
        self.directory.mkdir(parents=True)
        write_manifest(self.directory, dataclasses.replace(description, **changes), {})
        return config

    def rates(self, config):
        """From the checkpoint to the end, and one more."""
        progress = starting_point(config, self.resumed, print)
        done, samples = progress.iteration, progress.consumed_samples
        steps = range(config.training.remaining(done, samples)[0] + 1)
        curve = Curve(**progress.curve)
        return [curve.rates(done + n, samples + config.training.samples_in(n, samples))[0] for n in steps]

    @property
    def next_rate(self):
        progress = self.resumed.progress
        return Curve(**progress.curve).rates(progress.iteration, progress.consumed_samples)[0]


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "run")


def inherited_part(config):
    exempted = names_in(Scope.LAUNCH)
    return {name: value for name, value in config.flat().items() if name not in exempted}


# A field that cannot take just any other value, or not by itself. `{d}` is a folder with datasets.
WORDS = {
    "pipeline_model_parallel_layout": "EttttL",
    "num_attention_heads": "2",
    "hidden_size": "32",
    "kv_channels": "8",
    "num_query_groups": "2 --group-query-attention",
    "seq_length": "16",
    "max_position_embeddings": "64",
    "window_size": "7,0",
    "window_attn_skip_freq": "2 --window-size 7,0",
    "moe_layer_freq": "2 --num-experts 2",
    "glu_linear_offset": "1 --swiglu",
    "activation_func_clamp_value": "7 --swiglu",
    "mtp_num_layers": "1 --position-embedding-type rope",
    "multi_latent_attention": "--position-embedding-type rope --disable-bias-linear",
    "experimental_attention_variant": "gdn --linear-attention-freq 2 --disable-bias-linear",
    "global_batch_size": "16",
    "rampup_batch_size": "4 4 100",
    "step_batch_size_schedule": "0:4 1K:8",
    "seq_length_schedule": "0:8 1K:32",
    "iterations_to_skip": "7-8",
    "recompute_per_stage": "full",
    "train_samples": "400",
    "train_epochs": "3 --data-path {d}/a",
    "min_lr": "1e-5",
    "fp8_opt_level": "O2",
    "cuda_graph_impl": "local --bf16",
    "overlap_param_gather": "--use-distributed-optimizer",
    "num_layers_per_virtual_pipeline_stage": f"1 {PP2}",
    "num_virtual_stages_per_pipeline_rank": f"2 {PP2}",
    "decoder_first_pipeline_num_layers": f"1 {PP2}",
    "decoder_last_pipeline_num_layers": f"1 {PP2}",
    "sequence_parallel": TP2,
    "expert_model_parallel_size": "2 --num-experts 2",
    "num_distributed_optimizer_instances": "2 --use-distributed-optimizer",
    "vocab_size": "400",
    "eod_token": "7",
    "data_path": "{d}/a",
    "train_data_path": "{d}/a --no-mock-data",
    "valid_data_path": "{d}/a --no-mock-data",
    "test_data_path": "{d}/a --no-mock-data",
    "data_args_path": "{d}/blend.txt",
    "per_split_data_args_path": "{d}/blend.json --no-mock-data",
    "split": "9,1 --data-path {d}/a",
    "sft": "--data-path {d}/a",
    "lora_alpha": "8 --lora-rank 2",
    "lora_modules": "linear_qkv --lora-rank 2",
    "lora_train_embeddings": "--lora-rank 2",
    "freeze": "embedding",
    "optimizer": "muon",
    "output_logit_dtype": "fp32 --bf16",
}
# The checkpoint has a copy of these files, under names of its own.
TOKENIZER_FILES = {"tokenizer_model", "vocab_file", "merge_file"}


def another_value(name):
    setting = SETTINGS[name]
    choices, hint = setting.field.metadata["flag"].choices, typing.get_type_hints(setting.part)[name]
    if name in WORDS or hint in (bool, bool | None):
        return WORDS.get(name, "")
    if choices:
        return next(
            choice for choice in choices if choice not in (setting.default, (setting.default or "-")[0])
        )
    is_fraction = "float" in str(hint) and (setting.field.metadata["flag"].at_least or 0) < 1
    return "0.25" if is_fraction else "4" if setting.default == 2 else "2"


@pytest.mark.parametrize("has_settings", [True, False], ids=["today's manifest", "a released one"])
def test_every_setting_that_is_not_exempted_comes_back(tmp_path, has_settings):
    write(tmp_path / "a", counting(0))
    (tmp_path / "blend.txt").write_text(f"1 {tmp_path}/a")
    (tmp_path / "blend.json").write_text(f'{{"train": "{tmp_path}/a"}}')
    names = sorted(SETTINGS.keys() - names_in(Scope.LAUNCH) - TOKENIZER_FILES)
    if not has_settings:  # which differs only in what other settings imply
        names = [
            name for name in names if name.startswith(("fp8_", "train_", "eval_", "main_", "use_", "sft"))
        ]
    for name in names:
        run, flags = Run(tmp_path / name), f"{SETTINGS[name].flag} {another_value(name).format(d=tmp_path)}"
        first = run.start(flags, world=2, steps=1, **({} if has_settings else {"settings": {}}))
        assert getattr(getattr(first, part_of(name)), name) != SETTINGS[name].default, name
        again = run.resume(world=2)
        assert inherited_part(again) == inherited_part(first), name
        assert not [notice for notice in again.notices if notice not in first.notices], name


def part_of(name):
    return next(part for part, kind in RunConfig.parts().items() if kind is SETTINGS[name].part)


def test_only_these_are_exempted_besides_the_logging():
    exempted = {name for name in names_in(Scope.LAUNCH) if part_of(name) != "logging"}
    assert exempted == {
        *("save", "no_save", "load", "ckpt_step", "finetune", "pretrained_checkpoint"),
        *("no_load_optim", "no_load_rng", "exit_on_missing_checkpoint"),
        *("use_checkpoint_args", "override_checkpoint_args", "skip_train", "build_data_cache_only"),
        "end_of_script_flags",
        *("override_opt_param_scheduler", "use_checkpoint_opt_param_scheduler"),
        *("exit_interval", "exit_duration_in_mins", "exit_signal_handler", "data_cache_path"),
        *("distributed_backend", "distributed_timeout_minutes", "moe_per_layer_logging"),
    }


def test_whatever_may_change_can_be_undone():
    for name in SETTINGS.keys() - names_in(Scope.LAUNCH, Scope.WEIGHTS):
        # None follows the level.
        undone = False if name == "fp8_saved_activations" else SETTINGS[name].default
        assert parse_flags([SETTINGS[name].undoing_flag], "gpt")[0][name] == undone


@pytest.mark.parametrize(
    ("first", "later", "same_as"),
    [
        ("--eod-mask-loss --no-fused-casts", "--no-eod-mask-loss --fused-casts", ""),
        (
            "--fp8-opt-level O1 --fp8-recipe rowwise",
            "--fp8-opt-level O2",
            "--fp8-opt-level O2 --fp8-recipe rowwise",
        ),
        ("--fp8-opt-level O3", "--fp8-opt-level O1", "--fp8-opt-level O1"),
        ("--fp8-opt-level O3", "--fp8-recipe mxfp8", "--fp8-opt-level O3 --fp8-recipe mxfp8"),
        ("--fp8-opt-level O3 --overlap-param-gather --fp8-format e4m3", "--bf16", "--bf16"),
        ("--fp8-opt-level O2 --fp8-comm dp", "--fp8-opt-level none", ""),
        ("--lr-warmup-fraction 0.1", f"--lr-warmup-iters 0 {OVERRIDE}", ""),
        ("--train-samples 80", "--train-iters 10", ""),
        ("--data-path a --split 9,1", "--data-path 1 a 2 b", "--data-path 1 a 2 b --split 9,1"),
        ("--data-path a --split 1", "--train-data-path b", "--no-mock-data --train-data-path b"),
        (
            "--no-mock-data --train-data-path a --valid-data-path b",
            "--train-data-path c",
            "--no-mock-data --train-data-path c --valid-data-path b",
        ),
        ("--full-validation", "--eval-iters 3", "--eval-iters 3"),
        ("--rampup-batch-size 4 2 100", "--step-batch-size-schedule 0:8", "--step-batch-size-schedule 0:8"),
        (
            "--recompute-per-stage full",
            "--recompute-granularity selective",
            "--recompute-granularity selective",
        ),
        (LLAMA, "--seq-length 64", f"{LLAMA} --seq-length 64"),
    ],
)
@pytest.mark.parametrize("changes", [{}, {"settings": {}}], ids=["today's manifest", "a released one"])
def test_what_follows_from_a_changed_flag_follows_it(run, first, later, same_as, changes):
    run.start(first, **changes)
    fresh = parse_run(shlex.split(f"{TINY} {same_as}"), "gpt", 1)
    assert inherited_part(run.resume(later)) | {"token_offset": 0} == inherited_part(fresh)


def test_a_flag_that_is_only_repeated_changes_nothing(run):
    first = run.start("--bf16 --fp8-opt-level O3 --weight-decay 0.1")
    again = run.resume("--bf16", base=TINY)
    assert inherited_part(again) == inherited_part(first) and not again.notices


def test_fp32_state_is_refused_beside_an_inherited_level_that_has_none(run):
    run.start("--fp8-opt-level O2")
    with pytest.raises(UserError, match="--exp-avg-dtype fp32: --fp8-opt-level O2"):
        run.resume("--exp-avg-dtype fp32")


def test_the_format_that_auto_chose_stays(run):
    run.save(
        parse_run(f"{TINY} --fp8-opt-level O2 --fp8-format auto".split(), "gpt", 1).with_fields(
            fp8_format="none"
        )
    )
    assert run.resume().precision.fp8_format == "none"


@pytest.mark.parametrize(
    ("flags", "world", "layout", "micro_batch"),
    [
        ("", 4, "TP2 x PP2 (interleaved, 2 chunks a stage) x DP1", 4),
        ("", 16, "TP2 x PP2 (interleaved, 2 chunks a stage) x DP4", 1),
        ("", 2, "TP1 x PP1 x DP2", 4),
        (TP2, 8, "TP2 x PP1 x DP4", 2),
        ("--micro-batch-size 8", 4, None, 8),
    ],
)
def test_the_layout_gives_way_and_the_batch_stays(run, flags, world, layout, micro_batch):
    run.start(f"{TP2} {SP} {PP2} --num-virtual-stages-per-pipeline-rank 2 --micro-batch-size 4", world=4)
    if layout is None:
        with pytest.raises(UserError, match=r"(?s)8 is not divisible.*--global-batch-size.*inherited from"):
            run.resume(flags, world)
        return
    config = run.resume(flags, world)
    assert str(Layout.of(config.parallel, config.model, config.data_parallel_size)) == layout
    assert (config.training.micro_batch_size, config.training.global_batch_size) == (micro_batch, 8)


def test_a_batch_that_no_flag_set_stays_while_the_micro_batches_fit_it(run):
    run.start(world=4, base=TINY.replace("--global-batch-size 8", ""))
    assert run.save(run.resume("--micro-batch-size 2", world=1)).training.global_batch_size == 8
    config = run.resume("--micro-batch-size 3", world=2)
    assert (
        config.training.global_batch_size == 6 and "--global-batch-size is 6, and was 8" in config.notices[0]
    )


def test_a_pretrained_model_passes_on_its_model_and_nothing_of_its_run(run):
    first = run.start(
        f"{LLAMA} --rotary-base 5e5 --norm-epsilon 1e-6 --fp8-opt-level O2 --seed 5 --eod-mask-loss"
    )
    for source in (f"--pretrained-checkpoint {run.folder}", f"--load {run.folder} --finetune"):
        config = parse_run(f"{source} --mock-data --train-iters 1 --lr 1".split(), "gpt", 1)
        assert (config.model, config.tokenizer) == (first.model, first.tokenizer)
        assert (config.training.seed, config.precision.bf16, config.data.eod_mask_loss) == (
            1234,
            False,
            False,
        )


def test_a_pretrained_models_length_gives_way_to_a_lower_limit(run):
    run.start(LLAMA)
    assert run.resume("--finetune --max-position-embeddings 16 --train-iters 0").model.seq_length == 16


def test_an_evaluation_has_its_runs_settings_at_any_micro_batch(run):
    run.start(
        "--data-path a --split 8,2 --seed 5 --fp8-opt-level O3 --rampup-batch-size 4 2 100 --save-interval 500"
    )
    config = run.resume("--skip-train --micro-batch-size 3")
    assert (config.data.split, config.training.seed, config.precision.fp8_opt_level) == ("8,2", 5, "O3")
    assert not [notice for notice in config.notices if "no effect" in notice]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hidden-size 32", "--hidden-size is 32 but was 64"),
        ("--finetune --num-attention-heads 8", "--num-attention-heads is 8 but was 4"),
        ("--use-checkpoint-args --override-checkpoint-args --qk-layernorm", "saved without --qk-layernorm"),
        ("--use-checkpoint-args --num-experts 4", "import --num-experts turns a dense"),
        ("--num-experts 4 --use-checkpoint-args --finetune", "import --num-experts turns a dense"),
        ("--rotary-base 5e5", "--override-checkpoint-args"),
        ("--use-checkpoint-args --rotary-base 5e5", "--override-checkpoint-args"),
        ("--data-path a", "trial on --mock-data"),
        ("--train-data-path a --exit-interval 7", "trial on --mock-data"),
    ],
)
def test_what_cannot_be_right_is_refused(run, flags, message):
    run.start(LLAMA)
    with pytest.raises(UserError, match=message):
        run.resume(flags)


def test_mock_data_does_not_go_on_with_a_real_run_but_may_start_from_it(run):
    run.start("--data-path a")
    with pytest.raises(UserError, match="run on real data"):
        run.resume("--mock-data")
    assert run.resume("--finetune", base=TINY).data.mock_data


def test_use_checkpoint_args_replaces_a_scripts_model_and_the_override_keeps_what_fits(run):
    model, script = run.start(LLAMA).model, f"{TINY} --hidden-size 128 --rotary-base 5e5"
    config = run.resume("--use-checkpoint-args", base=script)
    assert config.model == model and "replaces the earlier --hidden-size, --rotary-base" in config.notices[0]
    config = run.resume("--use-checkpoint-args --override-checkpoint-args", base=script)
    assert config.model == dataclasses.replace(model, rotary_base=5e5)
    assert "--rotary-base is 500000, and was 10000" in config.notices[1]


@pytest.mark.parametrize("longer", ["--train-iters 100", "--train-iters 8", "--train-samples 800"])
def test_another_length_never_makes_the_rate_jump_unasked(run, longer):
    planned = run.rates(run.start(COSINE))
    with pytest.raises(UserError, match=f"{longer}.*would jump"):
        run.resume(longer)
    assert run.rates(run.resume(f"{longer} {OVERRIDE}"))[0] != pytest.approx(planned[0])
    kept = run.resume(f"{longer} --lr 1 {KEEP}")
    assert run.rates(kept)[:4] == planned[:4]
    run.save(kept)
    assert run.rates(run.resume("--global-batch-size 4"))[:3] == planned[1:4]


@pytest.mark.parametrize(
    "schedule",
    [
        "",
        f"{COSINE} --lr-decay-iters 8",
        f"{COSINE} --lr-warmup-iters 6",
        "--lr-decay-style WSD --lr-wsd-decay-iters 3",
    ],
)
def test_a_longer_run_needs_no_override_where_it_is_the_run_that_was_planned_so(run, tmp_path, schedule):
    other = Run(tmp_path / "other")
    run.start(schedule)
    planned = other.rates(other.start(f"{schedule} --train-iters 30"))
    assert run.rates(run.resume("--train-iters 30")) == planned


def test_an_anneal_needs_no_override_unless_the_rate_would_jump(run):
    run.start("--min-lr 1e-4 --lr-warmup-iters 4", steps=10)
    anneal = "--train-iters 20 --lr-decay-style WSD --lr-wsd-decay-iters"
    rates = run.rates(run.resume(f"{anneal} 10"))
    assert (rates[0], rates[-1]) == (1e-3, 1e-4)
    for flags in (f"{anneal} 11", f"{anneal} 5 --lr 2e-3"):
        with pytest.raises(UserError, match="would jump"):
            run.resume(flags)


@pytest.mark.parametrize("batch", [4, 16])
@pytest.mark.parametrize("steps", [1, 5, 16])
@pytest.mark.parametrize(
    "schedule",
    [
        f"{COSINE} --train-iters 20 --lr-warmup-iters 3",
        f"{COSINE} --train-iters 20 --lr-warmup-samples 24",
        f"{COSINE} --train-samples 160 --lr-warmup-iters 3",
        "--train-iters 20 --min-lr 1e-5 --lr-decay-style WSD --lr-wsd-decay-samples 48",
        "--train-samples 160 --min-lr 1e-5 --lr-decay-style WSD --lr-wsd-decay-iters 6",
    ],
)
def test_under_another_batch_the_rate_goes_on_from_where_it_was_and_ends_with_the_run(
    run, schedule, steps, batch
):
    run.start(schedule, steps=steps + (steps % 2) * ("--train-samples" in schedule))
    rates = run.rates(run.resume(f"--global-batch-size {batch}"))
    assert rates[0] == pytest.approx(run.next_rate) and rates[-1] == pytest.approx(1e-5)
    assert rates[-2] > 1.01e-5


def test_a_run_of_the_first_release_keeps_its_curve_in_samples_through_every_resume(run):
    config = run.start(
        "--global-batch-size 16 --rampup-batch-size 8 8 160 --train-iters 40 --lr-warmup-iters 10"
    )
    saved = read_manifest(run.directory)[0]
    del saved.progress["curve"]["samples_per_step"], run.resumed.progress.curve["samples_per_step"]
    (run.directory / "manifest.json").unlink()
    write_manifest(run.directory, dataclasses.replace(saved, settings={}), {})
    for done in (5, 6):
        config = run.resume()
        assert run.rates(config).index(1e-3) == 20 - done  # 10 full batches are 20 of the first size
        run.save(config)


@pytest.mark.parametrize(
    "data", ["--data-path 1 a 3 b", "--data-path '1 a 3 b'", "--data-args-path blend.txt"]
)
def test_relative_data_paths_are_found_from_another_folder(run, tmp_path, monkeypatch, data):
    home, elsewhere = tmp_path / "my home", tmp_path / "elsewhere"
    for folder in (home, elsewhere):
        folder.mkdir()
        for name in "ab":
            write(folder / name, counting(0))
        (folder / "blend.txt").write_text("1 a\n3 b\n")
    monkeypatch.chdir(home)
    run.start(data)
    monkeypatch.chdir(elsewhere)
    for _ in range(2):
        blend = run.save(run.resume()).data.blends[0]
        assert (blend.prefixes, blend.weights) == ((f"{home}/a", f"{home}/b"), (1, 3))


def test_relative_data_paths_move_with_their_folder(run, tmp_path, monkeypatch):
    (tmp_path / "old").mkdir()
    monkeypatch.chdir(tmp_path / "old")
    write(tmp_path / "old/a", counting(0))
    run.start("--data-path a")
    (tmp_path / "old").rename(tmp_path / "new")
    assert run.resume().data.blends[0].prefixes == ("a",)


@pytest.mark.parametrize(
    ("flags", "evaluates"),
    [
        ("--data-path a --split 95,5", True),
        ("--no-mock-data --train-data-path a --valid-data-path b", True),
        ("--data-path a --split 95,5 --eval-iters 0", False),
        ("--data-path a --split 1,0,0", False),
    ],
)
def test_data_that_is_held_out_is_evaluated_on(flags, evaluates):
    training = parse_run(f"{TINY} {flags}".split(), "gpt", 1).training
    assert bool(training.eval_iters) == bool(training.eval_interval) == evaluates


def test_plan_reads_a_run_as_the_trainer_does(run):
    flags = f"{TINY} {LLAMA} --fp8-opt-level O2 {TP2} {SP} {PP4} --context-parallel-size 2"
    run.start(flags, world=16)
    assert command(f"plan --layouts 0 --load {run.folder}") == command(f"plan --layouts 0 {flags}")


@pytest.mark.parametrize(
    "changes",
    [{"settings": {"fp8_comm": ["tp", "ether"]}}, {"progress": {}}, {"progress": {"data_phases": [{}]}}],
)
def test_a_stored_value_that_no_run_would_have_is_damage(run, changes):
    run.start(**changes)
    with pytest.raises(UserError, match="no checkpoint is whole"):
        run.resume()


@pytest.mark.parametrize("later", ["--weight-decay 0.5 --global-batch-size 16", "--seed 3"])
def test_a_restarted_branch_keeps_its_own_settings_when_its_source_has_moved_on(run, tmp_path, later):
    run.start("--train-iters 100")
    branch = Run(tmp_path / "anneal")
    line = f"--save {branch.folder} --train-iters 15 --lr-decay-style WSD --lr-wsd-decay-iters 10"
    branch.resumed = run.resumed
    first = branch.save(run.resume(line), steps=2)
    run.save(run.resume(later), steps=4)
    assert inherited_part(run.resume(line)) == inherited_part(first)


def test_flags_that_do_not_suit_the_run_in_save_take_nothing_from_it(run):
    run.start("--weight-decay 0.5")
    for other in ("--num-layers 2", "--lr 0.5"):
        config = parse_run(shlex.split(f"{TINY} {other} --save {run.folder}"), "gpt", 1)
        assert config.origin is None


def test_an_edit_of_a_script_counts_and_so_does_an_argument_that_goes_back_to_its_value(run):
    script = f"{TINY} --weight-decay 0.1 --clip-grad 2 --end-of-script-flags"
    run.start("--weight-decay 0.5", base=script)
    run.save(run.resume())  # without the script
    assert run.resume(base=script).optimizer.weight_decay == 0.5
    assert run.resume("--weight-decay 0.1", base=script).optimizer.weight_decay == 0.1
    edited = run.resume(base=script.replace("decay 0.1", "decay 0.2").replace("grad 2", "grad 3")).optimizer
    assert (edited.weight_decay, edited.clip_grad) == (0.2, 3)


def test_a_scripts_data_never_goes_on_from_a_trial_that_overruled_it(run):
    script = f"{TINY} --data-path books --end-of-script-flags"
    run.start("--mock-data", base=script)
    with pytest.raises(UserError, match="from a trial on --mock-data"):
        run.resume(base=script)


def test_a_value_that_one_side_lacks_is_put_in_words(run):
    run.start("--position-embedding-type rope --rotary-seq-len-interpolation-factor 2")
    with pytest.raises(UserError, match=r"flags: it was saved without --mtp-num-layers\. "):
        run.resume("--mtp-num-layers 1")
    with pytest.raises(UserError, match=r"it was saved with --rotary-seq-len-interpolation-factor 2\. "):
        run.resume("--no-rotary-seq-len-interpolation-factor")
    (notice,) = run.resume(
        "--no-rotary-seq-len-interpolation-factor --window-size 7,0 --override-checkpoint-args"
    ).notices
    assert "--rotary-seq-len-interpolation-factor 2 is gone" in notice
    assert "--window-size 7,0 is new" in notice


@pytest.mark.parametrize("start", ["--finetune --train-iters 5", "--override-checkpoint-args"])
def test_a_new_yarn_stretches_the_stored_models_length(run, start):
    run.start("--position-embedding-type rope --max-position-embeddings 8192")
    length = "--yarn-original-max-position-embeddings"
    yarn = "--position-embedding-type yarn --rotary-scaling-factor 4 --max-position-embeddings 32768"
    with pytest.raises(UserError, match=f"it was saved without {length}"):
        run.resume(f"{yarn} {length} 8192")
    for flags, expected in ((f"{length} 4096", 4096), ("", 8192)):
        config = run.resume(f"{start} {yarn} {flags}", base=TINY)
        assert config.model.yarn_original_max_position_embeddings == expected
        assert f"{length} {expected} is new" in "".join(config.notices)
    run.save(config)
    for flags in ("", yarn, "--override-checkpoint-args --rotary-scaling-factor 8"):
        assert run.resume(flags).model.yarn_original_max_position_embeddings == 8192


def test_a_pretrained_mixture_is_told_that_its_configs_loss_is_not_applied(run):
    (new,) = run.start("--num-experts 4").notices
    (pretrained,) = run.resume("--finetune", base=TINY).notices
    assert "nothing evens out" in new and "router_aux_loss_coef" not in new
    assert pretrained.startswith(new) and "router_aux_loss_coef is not applied" in pretrained
    assert not run.resume("--finetune --moe-aux-loss-coeff 0.01", base=TINY).notices
