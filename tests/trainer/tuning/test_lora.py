"""LoRA against PEFT, under each layout, and from its checkpoints to its exports."""

import functools
import json
import shutil

import peft
import pytest
import safetensors.torch
import torch
from packaging.version import Version

from megatron.trainer.arguments.parsing import parse_run
from megatron.trainer.support.errors import UserError
from tests.support.experts import EP2
from tests.support.numerics import assert_same_direction
from tests.support.training import (
    PP2,
    SP,
    TP2,
    first_batches,
    train,
    whole_tensors,
    with_trainer,
)
from tests.trainer.checkpoint.helpers import assert_same_bits, command, opened, reshape, tensors_in
from tests.trainer.checkpoint.test_huggingface import random_model
from tests.trainer.tuning.helpers import FSDP, GROUPS, O2, O3, RUN, TOKENS, exported, loaded, relative_error

SLOW = pytest.mark.slow
LORA = "--lora-rank 3 --lora-alpha 5"
CP2 = "--context-parallel-size 2"


@pytest.fixture(scope="module")
def trained(imported, tmp_path_factory):
    """Gives the --save folder of two steps in FP32, after which B is no longer zero."""

    @functools.cache
    def run(name, flags=""):
        folder = tmp_path_factory.mktemp("lora") / "saved"
        base = imported(name) / "base"
        train(f"--pretrained-checkpoint {base} {LORA} {flags} --save {folder} --exit-interval 2", base=RUN)
        return folder

    return run


def next_step(trainer):
    engine = trainer.engine
    batches = first_batches(trainer)
    loss = engine.totals(engine.backward(batches, seed=0, iteration=0)).means()["lm_loss"]
    return loss, whole_tensors(engine, lambda state: state.read_grad(state.owns)), batches


@functools.cache
def step_after(saved, layout="", ranks=1):
    return with_trainer(next_step, f"--load {saved} {layout}", ranks, base=RUN)[0]


def peft_model(folder, saved, tmp_path):
    adapter = exported(saved, tmp_path / "adapter", "--adapter")
    return peft.PeftModel.from_pretrained(loaded(folder / "hf"), str(adapter), is_trainable=True).eval()


def as_pefts(gradients, name, config):
    """Cut by hand: the rows of QKV go group by group, and those of an MLP's first linear are gates and then ups."""
    if name == "gpt2":
        modules = {
            "linear_qkv": "attn.c_attn",
            "linear_proj": "attn.c_proj",
            "fc1": "mlp.c_fc",
            "fc2": "mlp.c_proj",
        }
        modules = {ours: [f"transformer.h.{{}}.{theirs}"] for ours, theirs in modules.items()}
    else:
        modules = {
            "linear_qkv": [f"self_attn.{part}_proj" for part in "qkv"],
            "linear_proj": ["self_attn.o_proj"],
            "fc1": ["mlp.gate_proj", "mlp.up_proj"],
            "fc2": ["mlp.down_proj"],
        }
        modules = {ours: [f"model.layers.{{}}.{each}" for each in theirs] for ours, theirs in modules.items()}
    groups = getattr(config, "num_key_value_heads", config.num_attention_heads)
    result = {}
    for ours, gradient in gradients.items():
        theirs = next(names for word, names in modules.items() if word in ours)
        parts = gradient.chunk(len(theirs))
        if ours.endswith("linear_qkv.lora.B"):
            by_group = gradient.view(groups, -1, 16, gradient.shape[1])
            parts = [part.flatten(0, 2) for part in (by_group[:, :-2], by_group[:, -2:-1], by_group[:, -1:])]
            parts = [torch.cat(parts)] if name == "gpt2" else parts
        for module, part in zip(theirs, parts, strict=True):
            result[f"base_model.model.{module.format(ours.split('.')[2])}.lora_{ours[-1]}.default.weight"] = (
                part
            )
    return result


@pytest.mark.parametrize(
    ("name", "layout", "ranks"),
    [
        ("llama", f"{TP2} {SP}", 2),
        ("llama", PP2, 2),
        ("gpt2", TP2, 2),
        pytest.param("gpt2", f"{TP2} {SP} {PP2}", 4, marks=SLOW),
    ],
)
def test_the_fp32_loss_and_gradients_are_pefts(imported, trained, tmp_path, name, layout, ranks):
    model = peft_model(imported(name), trained(name), tmp_path)
    loss, gradients, batches = step_after(trained(name), layout, ranks)
    losses = []
    for batch in batches:
        by_token = torch.nn.functional.cross_entropy(
            model(batch["tokens"]).logits.mT, batch["labels"], reduction="none"
        )
        losses.append((by_token * batch["loss_mask"]).sum() / batch["loss_mask"].sum())
    expected = torch.stack(losses).mean()
    expected.backward()
    theirs = {key: param.grad for key, param in model.named_parameters() if param.requires_grad}
    ours = as_pefts(gradients, name, model.config)
    assert ours.keys() == theirs.keys()
    errors = [relative_error(ours[key], gradient) for key, gradient in theirs.items()]
    print(f"loss {abs(loss / expected.item() - 1):.1e}, gradients {max(errors):.1e}")
    assert loss == pytest.approx(expected.item(), rel=1e-5) and max(errors) < 1e-4


@pytest.mark.parametrize(
    ("name", "layout", "ranks"),
    [
        ("llama", f"{FSDP} --recompute-granularity full", 2),
        ("llama", f"{CP2} --mlp-tiles 2 --loss-tiles 2 --use-distributed-optimizer --overlap-grad-reduce", 2),
        ("mixtral", f"{TP2} {SP} {EP2} --use-distributed-optimizer", 4),
        pytest.param("llama", f"--tensor-model-parallel-size 4 {SP}", 4, marks=SLOW),
        pytest.param("mixtral", f"{EP2} {FSDP}", 4, marks=SLOW),
        *(pytest.param(name, f"{TP2} {SP}", 2, marks=SLOW) for name in ("deepseek", "qwen3.5", "gemma")),
    ],
)
def test_a_layout_has_the_gradients_of_one_rank(trained, name, layout, ranks):
    loss, gradients, _ = step_after(trained(name), layout, ranks)
    exact_loss, exact, _ = step_after(trained(name))
    assert loss == pytest.approx(exact_loss, rel=1e-5) and gradients.keys() == exact.keys()
    assert max(relative_error(gradients[key], exact[key]) for key in exact) < 1e-4


@pytest.mark.parametrize(
    ("name", "flags", "ranks"),
    [
        ("llama", f"{O3} {TP2} {SP} --fp8-outlier-channels 16", 2),
        ("gpt2", f"{O2} {FSDP} --fp8-recipe blockwise --fp8-outlier-channels 16", 2),
        pytest.param("llama", f"{O3} {FSDP} --fp8-recipe mxfp8", 2, marks=SLOW),
        pytest.param("llama", f"{O2} --fp8-recipe rowwise", 1, marks=SLOW),
        pytest.param("llama", f"{O3} --fp8-format none", 1, marks=SLOW),
    ],
)
def test_on_an_fp8_base_the_gradients_point_the_same_way(trained, name, flags, ranks):
    loss, gradients, _ = step_after(trained(name), flags, ranks)
    exact_loss, exact, _ = step_after(trained(name))
    assert loss == pytest.approx(exact_loss, rel=0.01) and loss != exact_loss
    assert_same_direction(gradients, exact, cosine=0.95, norm=0.1)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("llama", ""),
        ("llama", "--lora-modules q_proj,v_proj layers.1.self_attn.k_proj"),
        ("gpt2", "--lora-train-embeddings"),
        ("mixtral", ""),
        ("deepseek", "--lora-modules gate_proj"),
        pytest.param("deepseek", "--freeze layers.1", marks=SLOW),
        pytest.param("glm", "--lora-modules q_proj shared_experts.up_proj", marks=SLOW),
        pytest.param("mixtral", "--lora-modules w1 w3", marks=SLOW),
        *(pytest.param(name, "", marks=SLOW) for name in ("deepseek", "glm", "qwen3.5", "gpt-oss", "gemma")),
    ],
)
@torch.no_grad()
def test_peft_on_the_exported_adapter_computes_what_the_merged_export_does(
    imported, trained, tmp_path, name, flags
):
    saved = trained(name, flags)
    if name in ("deepseek", "glm") and Version(peft.__version__) < Version("0.22"):
        adapter = exported(saved, tmp_path / "adapter", "--adapter")
        with pytest.raises(UserError, match=r"dropped the adapter of .*PEFT 0\.22"):
            command(f"generate --load-dir {adapter} --prompt Hello")
        return
    merged = loaded(exported(saved, tmp_path / "merged"))(TOKENS).logits
    error = relative_error(peft_model(imported(name), saved, tmp_path)(TOKENS).logits, merged)
    print(f"{error:.1e}")
    assert error < 1e-5
    assert relative_error(loaded(imported(name) / "hf")(TOKENS).logits, merged) > 0.01


def test_an_adapter_names_its_base_and_modules_and_generate_takes_it(imported, trained, tmp_path):
    saved = trained("llama", "--lr 0.2")
    adapter = exported(saved, tmp_path / "adapter", "--adapter")
    config = json.loads((adapter / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(imported("llama") / "hf")
    assert config["target_modules"] == sorted(
        f"{part}_proj" for part in ("q", "k", "v", "o", "gate", "up", "down")
    )
    answers = [
        json.loads(
            command(f"generate --load-dir {folder} --prompt Hello --max-new-tokens 8 --json").splitlines()[-1]
        )
        for folder in (adapter, saved, imported("llama") / "hf")
    ]
    assert answers[0] == answers[1] != answers[2]
    random_model(
        tmp_path / "deeper", "LlamaForCausalLM", GROUPS | {"vocab_size": 400, "num_hidden_layers": 3}
    )
    for base, message in ((tmp_path / "deeper", "was not made for"), (saved, "has no config.json")):
        with pytest.raises(UserError, match=message):
            command(f"generate --load-dir {adapter} --prompt Hello --base-dir {base}")
    for change in ({"peft_type": "lora"}, {"r": "3"}):
        (adapter / "adapter_config.json").write_text(json.dumps(config | change))
        with pytest.raises(UserError, match=r"adapter_config\.json has a value that PEFT refuses"):
            command(f"generate --load-dir {adapter} --prompt Hello")


def test_an_adapter_does_not_name_a_base_that_computes_something_else(trained, tmp_path):
    adapter = exported(trained("llama", "--rotary-base 500"), tmp_path / "adapter", "--adapter")
    with pytest.raises(UserError, match="names no base model"):
        command(f"generate --load-dir {adapter} --prompt Hello")


def test_adapters_start_as_pefts_under_every_layout(imported, tmp_path):
    flags = f"--pretrained-checkpoint {imported('llama')}/base {LORA} --train-iters 1 --lr 0 --no-save-optim"
    train(f"{flags} --save {tmp_path}/one", base=RUN)
    train(f"{flags} --save {tmp_path}/two {TP2}", 2, base=RUN)
    tensors = tensors_in(tmp_path / "one")
    assert_same_bits(tensors_in(tmp_path / "two"), tensors)
    assert len(tensors) == 2 * 4 * 2
    for name, x in tensors.items():
        bound = x.shape[1] ** -0.5 if name.endswith("A") else 0
        assert 0.9 * bound <= x.abs().max() <= bound, name


@pytest.mark.parametrize(
    ("name", "flags", "ranks"),
    [
        ("llama", f"{O3} {TP2} {SP} --hidden-dropout 0.1", 2),
        pytest.param("deepseek", f"{O3} {EP2}", 2, marks=SLOW),
    ],
)
def test_a_resume_changes_no_bit_and_inherits_the_adapters(imported, tmp_path, name, flags, ranks):
    start = f"--pretrained-checkpoint {imported(name)}/base {LORA} {flags}"
    whole = train(f"{start} --save {tmp_path}/whole", ranks, base=RUN)
    first = train(f"{start} --save {tmp_path}/parts --exit-interval 2", ranks, base=RUN)
    reshape(reshape(tmp_path / "parts", tmp_path / "other", pp=2), tmp_path / "back")
    second = train(f"--load {tmp_path}/back --save {tmp_path}/back {flags}", ranks, base=RUN)
    assert first.losses + second.losses == whole.losses
    assert_same_bits(tensors_in(tmp_path / "back"), tensors_in(tmp_path / "whole"))
    assert all(".lora." in name for name in opened(tmp_path / "whole").tensors)


def test_a_new_run_from_an_adapters_checkpoint_starts_from_the_merged_weights(trained):
    exact_loss, _, _ = step_after(trained("llama"))
    for flags in ("", "--lora-rank 2"):
        run = train(f"--pretrained-checkpoint {trained('llama')} {flags} --train-iters 1", base=RUN)
        assert run.losses[0] == pytest.approx(exact_loss, rel=1e-5)


def test_a_base_that_has_changed_or_gone_is_refused_by_name(imported, tmp_path):
    base = shutil.copytree(imported("llama") / "base", tmp_path / "work" / "base")
    train(f"--pretrained-checkpoint {base} {LORA} --save {tmp_path}/work/saved --exit-interval 1", base=RUN)
    work = (tmp_path / "work").rename(tmp_path / "moved together")
    exported(f"'{work}/saved'", tmp_path / "first")

    saved = (work / "saved").rename(tmp_path / "saved")
    with pytest.raises(UserError, match=r"needs its base, .*work/base/release, .* as --base-dir"):
        exported(saved, tmp_path / "second")
    exported(saved, tmp_path / "second", f"--base-dir '{work}/base'")
    assert "--lora-rank=3" in command(f"inspect {saved}")
    with pytest.raises(UserError, match="does not read the base; drop --base-dir"):
        exported(saved, tmp_path / "third", f"--adapter --base-dir '{work}/base'")
    with pytest.raises(UserError, match="has no base; drop --base-dir"):
        exported(f"'{work}/base'", tmp_path / "third", f"--base-dir '{work}/base'")

    weights = safetensors.torch.load_file(imported("llama") / "hf" / "model.safetensors")
    weights["model.norm.weight"][0] += 1
    other = shutil.copytree(imported("llama") / "hf", tmp_path / "hf")
    safetensors.torch.save_file(weights, other / "model.safetensors")
    command(f"import --hf-model {other} --save-dir {base}")
    with pytest.raises(UserError, match=r"the base of .*saved/iter_0000001 has changed: .*work/base/release"):
        train(f"--load {saved}", base=RUN)
    assert train(f"--load {saved} --pretrained-checkpoint '{work}/base'", base=RUN).losses
    with pytest.raises(UserError, match="put it back there"):  # since here that flag names the adapters
        train(f"--pretrained-checkpoint {saved}", base=RUN)


def test_a_base_outlives_its_own_runs_pruning_and_a_link_that_moves_on(imported, tmp_path):
    first = (
        f"--pretrained-checkpoint {imported('llama')}/base --save {tmp_path}/first --load {tmp_path}/first"
    )
    train(f"{first} --save-interval 1 --keep-last-checkpoints 1 --exit-interval 1", base=RUN)
    latest = tmp_path / "latest"
    latest.symlink_to(tmp_path / "first/iter_0000001")
    tuning = f"--pretrained-checkpoint {latest} {LORA} --save {tmp_path}/tuned --load {tmp_path}/tuned"
    train(f"{tuning} --exit-interval 1", base=RUN)
    train(first, base=RUN)
    assert {path.name for path in tmp_path.glob("first/iter_*")} == {"iter_0000001", "iter_0000004"}
    latest.unlink()
    latest.symlink_to(tmp_path / "first/iter_0000004")
    assert len(train(tuning, base=RUN).losses) == 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            "--lora-rank 4 --lora-modules q_proj c_attn",
            "c_attn names no linear of the layers; they are o_proj, q_proj",
        ),
        ("--lora-rank 4 --lora-modules lm_head", "lm_head names no linear"),
        ("--lora-rank 0", "--lora-rank"),
        ("--lora-alpha 4", "--lora-alpha needs --lora-rank"),
        ("--lora-rank 4 --ckpt-format torch", "needs --ckpt-format torch_dist"),
        ("--lora-rank 4 --bf16 --cuda-graph-impl local", "no --lora-rank"),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused_before_training(imported, flags, message):
    with pytest.raises(UserError, match=message):
        parse_run(f"{RUN} --pretrained-checkpoint {imported('llama')}/base {flags}".split(), "gpt", 1)


def test_a_resume_cannot_change_what_is_trained(trained):
    with pytest.raises(UserError, match="--lora-rank is 4 but was 3"):
        parse_run(f"{RUN} --load {trained('llama')} --lora-rank 4".split(), "gpt", 1)
    assert parse_run(
        f"{RUN} --load {trained('llama')} --lora-modules all-linear".split(), "gpt", 1
    ).tuning.lora_rank


def test_lora_needs_trained_weights_and_an_adapter_needs_lora(imported, tmp_path):
    with pytest.raises(UserError, match="--lora-rank needs trained weights"):
        train(LORA)
    with pytest.raises(UserError, match="has no adapter"):
        exported(imported("llama") / "base", tmp_path / "adapter", "--adapter")
