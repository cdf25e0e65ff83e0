"""`megatron-fp8 reshape` and `inspect`."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron.trainer.checkpoint.stored import Piece, StoredTensor
from megatron.trainer.checkpoint.writer import write_checkpoint
from megatron.trainer.config.model import ModelConfig
from megatron.trainer.model.parameters import WORD_EMBEDDINGS, weight_shapes
from megatron.trainer.storage import schema
from megatron.trainer.storage.folder import Folder
from megatron.trainer.storage.manifest import Description
from megatron.trainer.support.errors import UserError
from tests.support.training import train
from tests.trainer.checkpoint.helpers import (
    DROPOUT,
    O3_DELAYED,
    SHORT,
    TP2_PP2,
    assert_same_bits,
    command,
    files_in,
    logits,
    names_in,
    opened,
    reshape,
    tensors_in,
)

FP32_RUN = f"{TP2_PP2} {SHORT}"
O3_RUN = f"{O3_DELAYED} {TP2_PP2} {DROPOUT} {SHORT}"
DISTRIBUTED = "--ckpt-format torch_dist"
PER_RANK = "--ckpt-format torch"
FAST = "--lr 1e-2 --micro-batch-size 8"


@pytest.mark.parametrize(
    ("flags", "family", "kinds"),
    [
        (FP32_RUN, "gpt", [DISTRIBUTED, PER_RANK, PER_RANK, DISTRIBUTED]),
        (O3_RUN, "gpt", [PER_RANK, DISTRIBUTED, DISTRIBUTED, PER_RANK]),
        (FP32_RUN, "bert", [PER_RANK, DISTRIBUTED, PER_RANK, DISTRIBUTED]),
    ],
    ids=["fp32", "O3", "bert"],
)
def test_to_four_stages_to_one_rank_and_back_changes_no_bit(saved, tmp_path, flags, family, kinds):
    original = folder = saved(flags, 4, family).folder
    expected = tensors_in(original)
    assert all(tensor.float().any() for name, tensor in expected.items() if "exp_avg_sq" in name)
    for number, (tp, pp) in enumerate([(1, 4), (1, 1), (4, 1), (2, 2)]):
        folder = reshape(folder, tmp_path / str(number), tp, pp, kinds[number])
        assert_same_bits(tensors_in(folder), expected)
    words = [opened(place).tensors[WORD_EMBEDDINGS].read() for place in (original, folder)]
    assert torch.equal(*words)  # padding included
    assert opened(folder).description.progress == opened(original).description.progress


def test_a_run_resumes_exactly_from_a_reshaped_low_precision_checkpoint(saved, tmp_path):
    whole = saved(O3_RUN, 4)
    reshape(whole.folder, tmp_path, 4, 1, f"{PER_RANK} --ckpt-step 3")
    assert train(f"{O3_RUN} --load {tmp_path}", 4).losses == whole.run.losses[3:]


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        ("--swiglu --num-layers 2", (2, 1, 4)),
        ("--num-attention-heads 8 --group-query-attention --num-query-groups 2", (1, 2)),
    ],
)
def test_logits_are_the_same_at_every_tp_size(saved, tmp_path, flags, sizes):
    source = folder = saved(f"{flags} --tensor-model-parallel-size {sizes[0]} {FAST}", sizes[0]).folder
    assert tensors_in(source)["decoder.layers.0.mlp.linear_fc1.bias"].std() > 0.01
    results = []
    for size in sizes:
        folder = reshape(folder, tmp_path / str(size), size, 1, PER_RANK)
        results.append(
            logits(f"{flags} --tensor-model-parallel-size {size} --load {folder} --finetune", size)
        )
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--target-tensor-parallel-size 4", "--num-query-groups 3 is not divisible by --target-tensor"),
        ("--target-pipeline-parallel-size 3", "sizes of 1, 2, 4 would work"),
        ("--target-num-layers-per-virtual-pipeline-stage 1", "needs a --target-pipeline-parallel-size of 2"),
        ("--target-tensor-parallel-size 0", "at least 1"),
        ("--ckpt-step 7", "its iterations are: 5, 10"),
        ("--num-layers 4", "describes its own model"),
    ],
)
def test_a_bad_target_is_refused_before_any_work(saved, tmp_path, flags, message):
    model = "--num-attention-heads 12 --hidden-size 96 --group-query-attention --num-query-groups 3"
    source = saved(f"{model} --tensor-model-parallel-size 1 {FAST}").folder
    with pytest.raises(UserError, match=message):
        command(f"reshape --load-dir {source} --save-dir {tmp_path}/out {flags}")
    assert not names_in(tmp_path)


class Numbered:
    """A tensor that holds its layer's number everywhere."""

    dtype = torch.float32

    def __init__(self, name, shape):
        self.shape, self.value = shape, schema.layer_of(name) or 0

    def read(self, box):
        return torch.full(box.size, float(self.value))


def write_numbered(folder, layers, hidden):
    model = ModelConfig(num_layers=layers, hidden_size=hidden, num_attention_heads=4, seq_length=32)
    tensors = {
        prefix + name: Numbered(name, shape)
        for name, shape in weight_shapes(model, 128)
        for prefix in ("", "optimizer.state.exp_avg.", "optimizer.state.exp_avg_sq.")
    }
    write_checkpoint(Folder(folder, "--save-dir"), Description(model, 128), tensors, {})
    return folder


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            "--target-num-layers-per-virtual-pipeline-stage 2",
            [{"model0": [0, 1], "model1": [4, 5]}, {"model0": [2, 3], "model1": [6, 7]}],
        ),
        ("--target-decoder-first-pipeline-num-layers 3", [{"model": [0, 1, 2]}, {"model": [3, 4, 5, 6, 7]}]),
    ],
)
def test_layers_keep_their_order_through_interleaved_and_uneven_stages(tmp_path, flags, expected):
    source = write_numbered(tmp_path / "source", 8, 16)
    staged = reshape(source, tmp_path / "staged", 1, 2, f"{PER_RANK} {flags}")
    command(f"reshape --load-dir {staged} --save-dir {tmp_path}/again {PER_RANK}")
    for stage, chunks in enumerate(expected):
        path = tmp_path / f"again/release/mp_rank_00_00{stage}/model_optim_rng.pt"
        state = torch.load(path, weights_only=False, mmap=True)
        for key, layers in chunks.items():
            assert [x[0, 0] for name, x in state[key].items() if name.endswith("fc2.weight")] == layers
    assert_same_bits(tensors_in(reshape(staged, tmp_path / "back")), tensors_in(source))


class Drawn:
    """Random values, and zeros beyond its last row."""

    dtype = torch.float32

    def __init__(self, shape, generator):
        self.shape = shape
        self.values = torch.randn(shape, generator=generator)

    def read(self, box):
        part = self.values[tuple(map(slice, box.offset, box.end))]
        return torch.cat([part, torch.zeros(box.size[0] - len(part), *box.size[1:])])


class Target(NamedTuple):
    tp: int
    pp: int
    flags: str


@st.composite
def models(draw):
    experts = draw(st.sampled_from([0, 2]))
    return ModelConfig(
        num_layers=4,
        hidden_size=8,
        ffn_hidden_size=16,
        num_attention_heads=4,
        seq_length=4,
        make_vocab_size_divisible_by=draw(st.sampled_from([1, 8])),
        swiglu=draw(st.booleans()),
        add_bias_linear=not experts and draw(st.booleans()),
        untie_embeddings_and_output_weights=draw(st.booleans()),
        num_experts=experts,
        moe_layer_freq=draw(st.sampled_from([None, "2"])) if experts else None,
    )


@st.composite
def targets(draw, model):
    tp = draw(st.sampled_from([1, 2, 4]))
    pp, stages = draw(
        st.sampled_from(
            [
                (1, ""),
                (2, ""),
                (4, ""),
                (2, "--target-num-layers-per-virtual-pipeline-stage 1"),
                (2, "--target-decoder-first-pipeline-num-layers 1"),
                (3, "--target-decoder-last-pipeline-num-layers 2"),
            ]
        )
    )
    kind = draw(st.sampled_from([DISTRIBUTED, PER_RANK]))
    flags = f"{stages} {kind}"
    if model.num_experts:
        expert_tp = tp if kind == PER_RANK else draw(st.sampled_from([1, 2]))
        flags += f" --target-expert-tensor-parallel-size {expert_tp}"
        flags += f" --target-expert-model-parallel-size {draw(st.sampled_from([1, 2]))}"
    return Target(tp, pp, flags)


@settings(max_examples=12)
@given(model=models(), vocab_size=st.integers(5, 40), data=st.data())
def test_drawn_tensors_keep_their_bits_through_drawn_layouts_and_back(model, vocab_size, data):
    generator = torch.Generator().manual_seed(0)
    tensors = {name: Drawn(shape, generator) for name, shape in weight_shapes(model, vocab_size)}
    rows = model.padded_vocab_size(vocab_size, 1)
    expected = {
        name: tensor.read(schema.Box.whole((rows, *tensor.shape[1:])))
        if schema.has_vocab_rows(name)
        else tensor.values
        for name, tensor in tensors.items()
    }
    back = Target(1, 1, "--target-expert-model-parallel-size 1")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "source")
        write_checkpoint(Folder(folder, "--save-dir"), Description(model, vocab_size), tensors, {})
        for number, target in enumerate([data.draw(targets(model)), data.draw(targets(model)), back]):
            folder = reshape(folder, Path(name, str(number)), *target)
            layout = opened(folder).description.layout
            assert (layout.tensor, layout.pipeline) == (target.tp, target.pp)
        assert_same_bits(tensors_in(folder), expected)


PEAK = """
import sys
from megatron.trainer.cli import main
for kind in ("torch_dist", "torch"):
    main(["reshape", "--load-dir", sys.argv[1], "--save-dir", sys.argv[1] + kind, "--ckpt-format", kind])
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.mark.slow
def test_peak_memory_does_not_grow_with_the_layers(tmp_path):
    def peak_megabytes(layers):
        source = write_numbered(tmp_path / str(layers), layers, 256)
        result = subprocess.run(
            [sys.executable, "-c", PEAK, source], capture_output=True, text=True, check=True
        )
        return int(result.stdout.split()[-1]) / 1000

    # The 24 layers more are 228 MB.
    assert peak_megabytes(32) - peak_megabytes(8) < 20


def test_no_command_overwrites_its_input_or_a_folder_in_use(saved, tmp_path):
    source = saved().folder
    before = files_in(source)
    (tmp_path / "notes.txt").write_text("mine")
    for target in (source, tmp_path):
        for words in (
            f"reshape --load-dir {source}",
            f"export --load-dir {source}",
            f"import --hf-model {source}",
        ):
            with pytest.raises(UserError, match="is not empty"):
                command(f"{words} --save-dir {target}")
    assert files_in(source) == before and names_in(tmp_path) == ["notes.txt"]


def test_inspect_gives_step_layout_precision_and_sizes(saved):
    folder = saved(O3_RUN, 4).folder
    report = json.loads(command(f"inspect {folder} --json --ckpt-step 3"))
    assert (report["iteration"], report["iterations_in_folder"], report["integrity"]) == (3, [3, 6], "ok")
    assert report["layout"] == "TP2 x PP2 x DP1"
    assert report["precision"] == "BF16, level O3, FP8 GEMMs (hybrid, delayed)"
    assert report["bytes_on_disk"] == sum(map(len, files_in(folder / "iter_0000003").values()))
    assert report["parameters"] == 4 * (12 * 64 * 64 + 13 * 64) + (301 + 32 + 2) * 64
    assert "[256, 64] float16" in command(f"inspect {folder}/iter_0000006 --tensors")


def test_an_o3_checkpoint_takes_at_most_five_and_a_half_bytes_per_parameter(saved):
    folder = saved("--fp8-opt-level O3 --hidden-size 256 --num-layers 2 --train-iters 1").folder
    assert json.loads(command(f"inspect {folder} --json"))["bytes_per_parameter"] <= 5.5


@pytest.mark.parametrize(
    ("boxes", "whole"),
    [
        ([((0, 0), (4, 2)), ((0, 2), (1, 2)), ((1, 2), (3, 2))], True),
        ([((0, 0), (4, 2)), ((0, 2), (3, 2))], False),
        ([((0, 0), (2, 4)), ((0, 0), (2, 4))], False),
        ([((0, 0), (2, 4)), ((1, 0), (2, 4))], False),
        ([((0, 0), (2, 4)), ((3, 0), (2, 4))], False),
    ],
)
def test_pieces_must_cover_a_tensor_exactly_once(boxes, whole):
    pieces = [Piece(schema.Box(*box), locate=None) for box in boxes]
    assert StoredTensor((4, 4), torch.float32, pieces).is_whole() == whole
