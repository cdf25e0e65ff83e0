"""The comparison's figures."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from megatron.trainer.compare.runs import Group
from megatron.trainer.errors import UserError
from megatron.trainer.units import format_bytes

LINKS = ("tp", "pp", "dp", "other")
# heading: (field, how it is written)
_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "step": ("step_seconds", lambda seconds: f"{seconds:.3g} s"),
    "state B/param": ("state_bytes_per_param", lambda size: f"{size:.2f}"),
    "peak memory": ("peak_memory_bytes", format_bytes),
    **{f"{link}/step": (link, format_bytes) for link in LINKS},
}


@dataclass(frozen=True)
class Table:
    field: str  # the loss that is compared
    caption: str
    rows: list[list[str]]  # the headings first

    def __str__(self) -> str:
        # A name could hold a terminal's control characters.
        rows = [["".join(c if c.isprintable() else "?" for c in cell) for cell in row] for row in self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
        return "\n".join([*lines, self.caption])


def tabulate(groups: Sequence[Group]) -> Table:
    """Against the first group, at the last step that all have reached."""
    for field in ("valid_loss", "lm_loss"):
        if shared := sorted(set.intersection(*(set(group.curve(field)) for group in groups))):
            break
    else:
        raise UserError("the runs have no step in common at which to compare their losses")
    # One step's training loss is mostly its batch's, so that is averaged.
    steps = shared[-1:] if field == "valid_loss" else shared[-max(1, len(shared) // 10) :]
    finals = [
        [statistics.fmean(run[field][step] for step in steps) for run in group.runs] for group in groups
    ]
    baseline = statistics.fmean(finals[0])
    rows = [["run", "seeds", "loss", "gap", "spread", *_COLUMNS]]
    for group, losses in zip(groups, finals, strict=True):
        loss = statistics.fmean(losses)
        gap = f"{loss / baseline - 1:+.2%}" if baseline and group is not groups[0] else "-"
        spread = f"{(max(losses) - min(losses)) / loss:.2%}" if loss and len(losses) > 1 else "-"
        figures = [(group.typical(name), write) for name, write in _COLUMNS.values()]
        cells = ["-" if value is None else write(value) for value, write in figures]
        rows.append([group.name, str(len(losses)), f"{loss:.4f}", gap, spread, *cells])
    where = (
        f"validation loss at step {steps[0]}"
        if field == "valid_loss"
        else f"mean training loss of steps {steps[0]} to {steps[-1]}"
    )
    caption = (
        f"Loss is the {where}. Gap is to the first row, and spread is the seeds' range. The rest are medians."
    )
    return Table(field, caption, rows)
