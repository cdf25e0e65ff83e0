"""Writes each step's metrics: to a JSON Lines file, to TensorBoard and to Weights & Biases."""

import importlib
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron.trainer.config.run import RunConfig
from megatron.trainer.errors import UserError

Row = dict[str, Any]


class MetricsFile:
    """Appends rows. With `resumed_at`, the rows of later steps, which are about to be run again, make way.

    They move to PATH.superseded, as does a last line that a crash cut short.
    """

    def __init__(self, path: Path, resumed_at: int | None) -> None:
        self._path = path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.is_file():
                self._set_aside(resumed_at)
            self._file = path.open("a", encoding="utf-8")
        except OSError as error:
            raise UserError(f"--metrics-file {path} cannot be written: {error.strerror}") from None

    def write(self, row: Row) -> None:
        self._file.write(json.dumps(_finite(row)) + "\n")
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def _set_aside(self, resumed_at: int | None) -> None:
        with self._path.open("r+b") as file:
            keep = end = 0
            for number, line in enumerate(file, 1):
                end += len(line)
                iteration = _iteration_of(line)
                if (
                    iteration is None
                    and line.strip()
                    and number == 1
                    and not line.startswith(b'{"iteration"'[: len(line)])
                ):
                    raise UserError(
                        f"--metrics-file {self._path} holds something other than metrics; choose another"
                    )
                if iteration is not None and (resumed_at is None or iteration <= resumed_at):
                    keep = end
            file.seek(keep)
            if tail := file.read():
                with self._path.with_name(self._path.name + ".superseded").open("ab") as aside:
                    aside.write(tail if tail.endswith(b"\n") else tail + b"\n")
                    aside.flush()
                    os.fsync(aside.fileno())
                file.truncate(keep)
            file.seek(max(keep - 1, 0))
            if file.read(1) not in (b"", b"\n"):
                file.write(b"\n")


class Metrics:
    """All the destinations that the flags ask for. Only the first rank has any."""

    def __init__(self, config: RunConfig, resumed_at: int | None) -> None:
        logging = config.logging
        self._interval = logging.tensorboard_log_interval
        self._file = MetricsFile(Path(logging.metrics_file), resumed_at) if logging.metrics_file else None
        self._board = self._wandb = None
        if logging.tensorboard_dir:
            writer = _optional("torch.utils.tensorboard", "--tensorboard-dir", "tensorboard").SummaryWriter
            try:
                self._board = writer(logging.tensorboard_dir, purge_step=resumed_at and resumed_at + 1)
            except OSError as error:
                raise UserError(f"--tensorboard-dir {logging.tensorboard_dir}: {error.strerror}") from None
        if logging.wandb_project:
            self._wandb = _optional("wandb", "--wandb-project", "wandb").init(
                project=logging.wandb_project,
                name=logging.wandb_exp_name,
                entity=logging.wandb_entity,
                dir=logging.wandb_save_dir,
                config=config.flat(),
            )

    def write(self, row: Row) -> None:
        if self._file is not None:
            self._file.write(row)
        if "lm_loss" in row and row["iteration"] % self._interval:
            return
        if self._board is not None:
            for name, value in _scalars(row):
                self._board.add_scalar(name, value, row["iteration"])
        if self._wandb is not None:
            self._wandb.log(dict(_scalars(row)), step=row["iteration"])

    def close(self) -> None:
        for destination in (self._file, self._board):
            if destination is not None:
                destination.close()
        if self._wandb is not None:
            self._wandb.finish()


def _optional(module: str, flag: str, package: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UserError(
            f"{flag} needs the {package} package; run `pip install {package}`, or drop the flag"
        ) from None


def _iteration_of(line: bytes) -> int | None:
    try:
        iteration = json.loads(line)["iteration"]
    except (ValueError, KeyError, TypeError):
        return None
    return iteration if isinstance(iteration, int) else None


def _finite(value: Any) -> Any:
    """JSON has no NaN, so a value that is not finite becomes null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _scalars(row: Row, prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in row.items():
        if isinstance(value, dict):
            yield from _scalars(value, f"{prefix}{name}/")
        elif name != "iteration":
            yield prefix + name, float(value)
