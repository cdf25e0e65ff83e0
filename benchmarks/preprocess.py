"""Speed and memory of `megatron-fp8 preprocess`, on a corpus repeated to the sizes asked for.

python benchmarks/preprocess.py CORPUS... [--tokenizer-type T ...] [--speed-mb 50] [--memory-mb 50 500]

Without tokenizer flags it trains a SentencePiece model on the corpus. Both sides of the speed ratio run in a
fresh process. The command is timed from start to exit; the bare tokenizer only while it encodes.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import sentencepiece

from megatron.trainer import cli
from megatron.trainer.config.data import SENTENCEPIECE_TYPES, TokenizerConfig
from megatron.trainer.config.flags import add_flags, build, flag_name
from megatron.trainer.corpus.documents import Corpus, CorpusConfig
from megatron.trainer.corpus.train_tokenizer import TrainTokenizerConfig, train_tokenizer
from megatron.trainer.tokenizers.pretrained import load_pretrained
from megatron.trainer.tokenizers.vocabulary_files import from_vocabulary

WORKERS = 2
BATCH = 1000


def write_corpus(texts: list[str], megabytes: int, path: Path) -> None:
    lines = itertools.cycle(json.dumps({"text": text}).encode() + b"\n" for text in texts)
    with path.open("wb") as file:
        while file.tell() < megabytes << 20:
            file.write(next(lines))


def bare_seconds(config: TokenizerConfig, path: Path) -> float:
    """The library's own batch call, from texts in memory to lists of ids."""
    os.environ.update(RAYON_NUM_THREADS=str(WORKERS), TOKENIZERS_PARALLELISM="true")
    encode: Callable[[list[str]], object]
    if config.tokenizer_type in SENTENCEPIECE_TYPES:
        encode = sentencepiece.SentencePieceProcessor(config.tokenizer_model, num_threads=WORKERS).encode
    else:
        is_pretrained = config.tokenizer_type == "HuggingFaceTokenizer"
        loaded = load_pretrained(config.tokenizer_model or "") if is_pretrained else from_vocabulary(config)
        model = loaded[0]
        model.no_truncation()

        def encode(batch: list[str]) -> object:
            return [encoding.ids for encoding in model.encode_batch_fast(batch, add_special_tokens=False)]

    texts = [json.loads(line)["text"] for line in path.read_bytes().splitlines()]
    start = time.perf_counter()
    for first in range(0, len(texts), BATCH):
        encode(texts[first : first + BATCH])
    return time.perf_counter() - start


def command(config: TokenizerConfig, path: Path) -> list[str]:
    words = ["preprocess", "--input", path, "--output-prefix", path.with_name("out"), "--workers", WORKERS]
    words.append("--overwrite")
    for name, value in vars(config).items():
        if value:
            words += [flag_name(name)] if value is True else [flag_name(name), value]
    return [sys.executable, "-m", "megatron.trainer.cli", *map(str, words), "--append-eod"]


def command_seconds(words: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(words, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def peak_megabytes(words: list[str]) -> float:
    """The largest resident size of the command and its workers together."""
    process = psutil.Popen(words, stdout=subprocess.DEVNULL)
    peak = 0
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(member.memory_info().rss for member in [process, *process.children(True)]))
        time.sleep(0.1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, words)
    return peak / 2**20


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpus", nargs="+", help="files that preprocess can read")
    parser.add_argument("--speed-mb", type=int, default=50)
    parser.add_argument("--memory-mb", type=int, nargs="*", default=[50, 500])
    parser.add_argument("--repeats", type=int, default=3, help="the best time of each side counts")
    add_flags(parser, TokenizerConfig)
    args = parser.parse_args(argv)
    texts = [text for _, parts in Corpus(CorpusConfig(tuple(args.corpus))) for text in parts[0]]
    config = build(TokenizerConfig, vars(args))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "corpus.jsonl")
        if config.tokenizer_type is None:
            train_tokenizer(
                texts, TrainTokenizerConfig(f"{folder}/tokenizer.model", config.vocab_size or 8192)
            )
            config = TokenizerConfig("SentencePieceTokenizer", f"{folder}/tokenizer.model")
        write_corpus(texts, args.speed_mb, path)
        bare = ours = float("inf")
        for _ in range(args.repeats):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                bare = min(bare, pool.submit(bare_seconds, config, path).result())
            ours = min(ours, command_seconds(command(config, path)))
        print(f"{config.tokenizer_type}, {args.speed_mb} MB of JSON Lines")
        print(f"bare tokenizer, {WORKERS} threads: {args.speed_mb / bare:6.2f} MB/s")
        print(f"preprocess, {WORKERS} workers:     {args.speed_mb / ours:6.2f} MB/s")
        print(f"ratio: {bare / ours:.2f} (target: 0.8 or more)")
        for megabytes in args.memory_mb:
            write_corpus(texts, megabytes, path)
            print(f"peak memory on {megabytes} MB: {peak_megabytes(command(config, path)):.0f} MB")


if __name__ == "__main__":
    cli.run(main)
