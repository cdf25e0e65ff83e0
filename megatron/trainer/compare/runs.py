"""Reads metrics files, and groups the seeds of one configuration."""

import codecs
import json
import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron.trainer.errors import UserError

Curve = dict[int, float]  # by iteration


@dataclass
class Group:
    """Runs that differ only in their seed. Each is its rows' numbers, by field and then by iteration."""

    name: str
    runs: list[dict[str, Curve]]

    def curve(self, field: str) -> Curve:
        """The mean over the runs, at the iterations that all of them have."""
        curves = [run.get(field, {}) for run in self.runs]
        shared = sorted(set(curves[0]).intersection(*curves[1:]))
        return {step: statistics.fmean(curve[step] for curve in curves) for step in shared}

    def typical(self, field: str) -> float | None:
        """The median step's value."""
        values = [value for run in self.runs for value in run.get(field, {}).values()]
        return statistics.median(values) if values else None


def read_groups(paths: Sequence[Path]) -> list[Group]:
    """A run is named after its file, or for `metrics.jsonl` its folder. An ending such as `.seed2` groups runs."""
    files = [path / "metrics.jsonl" if path.is_dir() else path for path in paths]
    names = [file.resolve().parent.name if file.stem == "metrics" else file.stem for file in files]
    groups: dict[str, Group] = {}
    for file, name in zip(files, names, strict=True):
        name = re.sub(r"[._-]seed\d+(?=$|\.jsonl$)", "", name if names.count(name) == 1 else str(file))
        groups.setdefault(name, Group(name, [])).runs.append(_read_run(file))
    return list(groups.values())


def _read_run(path: Path) -> dict[str, Curve]:
    try:
        data = path.read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        lines = re.split(r"\r\n|\r|\n", data.decode("utf-16" if wide else "utf-8-sig"))
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise UserError(f"{path} is not text; give a run's --metrics-file") from None
    run: dict[str, Curve] = {}
    last_step = 0
    for number, line in enumerate(lines, 1):
        row = _parse(line)
        # A live or killed run's last line may be incomplete.
        if row is None and (not line.strip() or (number == len(lines) and run)):
            continue
        if row is None:
            raise UserError(f"{path}, line {number} is not a row of metrics; give a run's --metrics-file")
        if "lm_loss" in row:
            if row["iteration"] <= last_step:
                raise UserError(
                    f"{path}, line {number}: step {row['iteration']} follows step {last_step}, so the file holds "
                    "more than one run; split it there"
                )
            last_step = row["iteration"]
        wire = row.get("wire_bytes")
        for field, value in (row | (wire if isinstance(wire, dict) else {})).items():
            if isinstance(value, int | float) and math.isfinite(value):
                run.setdefault(field, {})[row["iteration"]] = value
    if "lm_loss" not in run and "valid_loss" not in run:
        raise UserError(f"{path} has no loss yet")
    return run


def _parse(line: str) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("iteration"), int) else None
