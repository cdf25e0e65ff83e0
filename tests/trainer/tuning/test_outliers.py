"""Outlier channels in the trainer: their choice, what they gain, and what they cost."""

import functools

import pytest
import torch

from megatron.trainer.arguments.parsing import parse_run
from tests.support.chats import chat_tokenizer
from tests.support.experts import EP2
from tests.support.training import INTERLEAVED, PP2, SP, TP2, first_batches, train, with_trainer
from tests.trainer.checkpoint.helpers import assert_same_bits, command, opened, tensors_in
from tests.trainer.checkpoint.test_huggingface import random_model
from tests.trainer.tuning.helpers import FSDP, MODELS, O2, O3, RUN, relative_error
from tests.trainer.tuning.test_freeze import LLAMA_8B, traced
from tests.trainer.tuning.test_lora import next_step

SLOW = pytest.mark.slow
PLANTED = [3, 17, 40, 41]
SOME = "--fp8-outlier-channels 12"


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Gives the flags of a run from a model whose norms have a few large gains, as a trained model's do."""

    @functools.cache
    def start(name):
        folder = tmp_path_factory.mktemp("planted")
        architecture, settings = MODELS[name]
        model = random_model(folder / "hf", architecture, settings | {"vocab_size": 400})
        for key, gain in model.named_parameters():
            if key.endswith("layernorm.weight"):
                gain.data *= 0.1
                gain.data[PLANTED] *= 30
        model.save_pretrained(folder / "hf")
        chat_tokenizer(folder / "hf")
        command(f"import --hf-model {folder}/hf --save-dir {folder}/base")
        return f"--pretrained-checkpoint {folder}/base"

    return start


def chosen(trainer):
    return trainer.checkpoints.outliers


@functools.cache
def choice(flags, ranks=1, family="gpt"):
    choices = with_trainer(chosen, flags, ranks, family, base=RUN)
    assert all(own == choices[0] for own in choices)
    return choices[0]


@pytest.mark.parametrize(
    ("name", "layout", "ranks"),
    [
        ("llama", f"{TP2} {SP} {PP2} {O2}", 4),
        ("llama", f"{FSDP} --context-parallel-size 2 --micro-batch-size 1 --seed 5", 2),
        ("mixtral", f"{TP2} {SP} {EP2}", 4),
        pytest.param("llama", f"{TP2} --fp8-recipe blockwise", 2, marks=SLOW),
    ],
)
def test_every_layout_chooses_the_same_channels_and_finds_the_planted_ones(planted, name, layout, ranks):
    flags = f"{planted(name)} {O3} {SOME}"
    channels = choice(flags)
    assert choice(f"{flags} {layout}", ranks) == channels
    assert len(channels) == 8 and all(len(set(own)) == 12 for own in channels.values())
    assert all(set(own) > set(PLANTED) for key, own in channels.items() if key.endswith(("qkv", "fc1")))


def test_a_fresh_model_has_none_unless_it_asks_and_a_trained_one_has_them(planted):
    assert with_trainer(chosen, O2)[0] == {}
    assert len(with_trainer(chosen, f"{O2} {SOME} {INTERLEAVED}", 2, "bert")[0]) == 16
    assert parse_run(f"{RUN} {planted('llama')} {O2}".split(), "gpt", 1).precision.outlier_channels == 128
    assert choice(f"{planted('llama')} {O2} --fp8-outlier-channels 0") == {}


@SLOW
@pytest.mark.parametrize("name", ["deepseek", "glm", "qwen3.5-experts", "gpt-oss", "gemma"])
def test_every_familys_linears_get_channels(imported, name):
    flags = f"--pretrained-checkpoint {imported(name)}/base {O3} {SOME}"
    assert len(choice(flags)) >= 8 and choice(f"{flags} {PP2}", 2) == choice(flags)


def test_a_resume_keeps_the_choice_and_changes_no_bit(planted, tmp_path):
    flags = f"{planted('llama')} {O3} --fp8-outlier-channels 30"
    whole = train(f"{flags} --save {tmp_path}/whole", 2, base=RUN)
    first = train(f"{flags} --save {tmp_path}/parts --exit-interval 2", 2, base=RUN)
    assert choice(f"--load {tmp_path}/parts {TP2}", 2) == choice(flags)
    assert choice(f"--pretrained-checkpoint {tmp_path}/parts {O3} --fp8-outlier-channels 30") != choice(flags)
    second = train(f"--load {tmp_path}/parts --save {tmp_path}/parts", 2, base=RUN)
    assert first.losses + second.losses == whole.losses
    assert_same_bits(tensors_in(tmp_path / "parts"), tensors_in(tmp_path / "whole"))
    assert (
        opened(tmp_path / "parts").description.outlier_channels
        == opened(tmp_path / "whole").description.outlier_channels
    )


def losses_of_tokens(trainer):
    losses = []
    head = trainer.engine.loss._head
    of_batch = head.token_values

    def watch(*arguments):
        values = of_batch(*arguments)
        losses.append(values.values.detach().flatten())
        return values

    head.token_values = watch
    _, gradients, _ = next_step(trainer)
    return torch.cat(losses), gradients


@functools.cache
def step(flags, ranks):
    return with_trainer(losses_of_tokens, flags, ranks, base=RUN)[0]


@pytest.mark.parametrize(
    ("name", "layout", "precision", "ranks"),
    [
        ("llama", f"{TP2} {SP}", f"{O3} --fp8-comm tp-gather", 2),
        ("llama", "", f"{O3} --fp8-recipe blockwise", 2),
        ("mixtral", EP2, f"{O2} --fp8-comm ep-dispatch", 2),
        pytest.param("llama", f"{TP2} {SP}", f"{O2} --fp8-comm none", 2, marks=SLOW),
        pytest.param("llama", f"{TP2} {SP}", f"{O3} --fp8-comm tp-gather --fp8-recipe mxfp8", 2, marks=SLOW),
        pytest.param("llama", FSDP, f"{O3} --fp8-recipe mxfp8", 2, marks=SLOW),
        pytest.param("llama", "", f"{O2} --fp8-recipe rowwise --no-fused-casts", 1, marks=SLOW),
        pytest.param("llama", "", f"{O3} --fp8-recipe delayed --fp8-stats-interval 1", 1, marks=SLOW),
        pytest.param("mixtral", EP2, f"{O3} --fp8-comm ep-dispatch --fp8-recipe blockwise", 2, marks=SLOW),
    ],
)
def test_with_all_channels_the_forward_pass_is_far_nearer_to_fp32s(planted, name, layout, precision, ranks):
    """Every expert takes every token, so that no rounding can change a route."""
    flags = f"{planted(name)} {layout}"
    if name == "mixtral":
        flags += " --moe-router-topk 4"
    exact, exact_gradients = step(flags, ranks)
    plain, plain_gradients = step(f"{flags} {precision} --fp8-outlier-channels 0", ranks)
    losses, gradients = step(f"{flags} {precision}", ranks)
    print(relative_error(losses, exact), relative_error(plain, exact))
    assert relative_error(losses, exact) < 0.3 * relative_error(plain, exact)
    errors = [
        [relative_error(found[key], gradient) for key, gradient in exact_gradients.items()]
        for found in (gradients, plain_gradients)
    ]
    print(max(errors[0]), max(errors[1]), sum(errors[0]), sum(errors[1]))
    assert max(errors[0]) < 0.2 and sum(errors[0]) < sum(errors[1])


def test_they_cost_a_llama_3_8b_layer_little_and_no_sync():
    plain, wider = (traced(f"{LLAMA_8B} --fp8-outlier-channels {count}").layer for count in (0, 128))
    print(plain, wider)
    assert plain.gemm_flops < wider.gemm_flops <= 1.03 * plain.gemm_flops
    assert plain.bytes < wider.bytes <= 1.1 * plain.bytes
    assert wider.host_syncs == 0


def logits_of(trainer):
    from fp8.mcore.models import Inputs

    (model,) = trainer.engine.chunks
    batch = first_batches(trainer)[0]
    with torch.no_grad():
        return model.logits(model(Inputs(batch["tokens"], batch["position_ids"])))


def test_an_imported_gpt2_has_fp32_logits_which_are_the_same_product_unrounded(imported):
    flags = f"--pretrained-checkpoint {imported('gpt2')}/base --bf16"
    wide, narrow = (
        with_trainer(logits_of, flags + more, base=RUN)[0] for more in ("", " --output-logit-dtype bf16")
    )
    assert torch.equal(wide.bfloat16(), narrow) and not torch.equal(wide, narrow.float())
