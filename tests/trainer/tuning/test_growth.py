"""A vocabulary that grows with the tokenizer."""

import json

import pytest
import torch
import transformers

from megatron.trainer.support.errors import UserError
from tests.support.chats import chat_tokenizer
from tests.support.training import PP2, TP2, train
from tests.trainer.checkpoint.helpers import command
from tests.trainer.checkpoint.test_huggingface import random_model
from tests.trainer.tuning.helpers import GROUPS, O3, RUN, exported, loaded

ADDED = [f"<new{number}>" for number in range(150)]  # more than the padding has room for
ON_DATA = RUN.replace("--mock-data", "--split 100,0")


def with_added_tokens(folder, tmp_path):
    """The flags of a run on text that has them."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "hf")
    tokenizer.add_tokens(ADDED)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "text.jsonl").write_text(f"{json.dumps({'text': '<new0>why<new149> because'})}\n" * 200)
    flags = f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {tmp_path}/tokenizer"
    command(f"preprocess --input {tmp_path}/text.jsonl --output-prefix {tmp_path}/text --workers 1 {flags}")
    return f"--pretrained-checkpoint {folder}/base {flags} --data-path {tmp_path}/text_text_document"


@pytest.mark.parametrize(("name", "layout"), [("gpt2", PP2), ("llama", TP2)], ids=["tied", "untied"])
@torch.no_grad()
def test_new_rows_are_the_mean_of_the_old_ones_which_stay(imported, tmp_path, name, layout):
    flags = with_added_tokens(imported(name), tmp_path)
    run = train(f"{flags} {layout} --lr 0 --train-iters 1 --save {tmp_path}/saved", 2, base=ON_DATA)
    assert "the vocabulary grows from 400 to 550 tokens" in run.output
    old, new = loaded(imported(name) / "hf"), loaded(exported(tmp_path / "saved", tmp_path / "export"))
    for table in ("get_input_embeddings", "get_output_embeddings"):
        before, after = (getattr(model, table)().weight for model in (old, new))
        assert torch.equal(after[:400], before)
        torch.testing.assert_close(after[400:], before.mean(0).expand(150, -1))
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "export").encode("<new149>") == [549]


@pytest.mark.parametrize("tuning", ["", "--lora-rank 4 --lora-train-embeddings"])
def test_added_tokens_are_learned_through_a_resume(imported, tmp_path, tuning):
    flags = f"{with_added_tokens(imported('gpt2'), tmp_path)} {O3} {tuning} --train-iters 30"
    train(f"{flags} --save {tmp_path}/saved --exit-interval 2", base=ON_DATA)
    train(f"{flags} --save {tmp_path}/saved --load {tmp_path}/saved", base=ON_DATA)
    folder = exported(tmp_path / "saved", tmp_path / "export", "--adapter" if tuning else "")
    answer = command(
        f"generate --load-dir {folder} --prompt '<new0>why' --no-chat-template --max-new-tokens 1"
    )
    assert answer.strip().endswith("<new0>why<new149>")


@pytest.mark.parametrize(
    ("tuning", "advice"),
    [("--lora-rank 4", "add --lora-train-embeddings"), ("--freeze lm_head", "take it out")],
)
def test_rows_that_could_not_be_learned_are_refused(imported, tmp_path, tuning, advice):
    with pytest.raises(UserError, match=f"has 150 tokens more than .*{advice}"):
        train(f"{with_added_tokens(imported('llama'), tmp_path)} {tuning}", base=ON_DATA)


@torch.no_grad()
def test_tokens_that_fit_in_an_imports_spare_rows_are_new_too(tmp_path):
    folder = tmp_path / "padded"
    random_model(folder / "hf", "LlamaForCausalLM", GROUPS | {"vocab_size": 640})
    chat_tokenizer(folder / "hf")
    command(f"import --hf-model {folder}/hf --save-dir {folder}/base")
    flags = with_added_tokens(folder, tmp_path)
    with pytest.raises(UserError, match=r"has 150 tokens more than .*add --lora-train-embeddings"):
        train(f"{flags} --lora-rank 4", base=ON_DATA)
    train(f"{flags} --lr 0 --train-iters 1 --save {tmp_path}/saved", base=ON_DATA)
    expected = loaded(folder / "hf").lm_head.weight
    expected[400:550] = expected[:400].mean(0)
    torch.testing.assert_close(
        loaded(exported(tmp_path / "saved", tmp_path / "export")).lm_head.weight, expected
    )
