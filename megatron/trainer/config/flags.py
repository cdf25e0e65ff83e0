"""Turns the fields of a config dataclass into command-line flags, and parsed flags back into it."""

import argparse
import dataclasses
import enum
import functools
import inspect
import math
import os
import re
import types
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NoReturn, TypeVar

from megatron.trainer.support.errors import UserError

Config = TypeVar("Config")
Value = TypeVar("Value")

# Values by the names of their fields. A value's type is its field's, so it is known only with the name.
FlagValues = Mapping[str, Any]
FlagDict = dict[str, Any]

_METAVARS: dict[type, str] = {int: "N", float: "X"}


class Scope(enum.Enum):
    """What a setting belongs to. `arguments.overlay` inherits it, refuses a change or names one by this alone.

    A flag is the run's unless it says otherwise: one that must not outlast its launch needs `scope=Scope.LAUNCH`.
    """

    # A pretrained model passes these three on too.
    WEIGHTS = enum.auto()  # no other value fits the tensors
    FUNCTION = enum.auto()  # what the same weights compute; fine-tuning may change it
    MODEL = enum.auto()  # a change is named
    RUN = enum.auto()  # it bears on the result, so a change is named
    ROUTINE = enum.auto()  # when the run evaluates and saves
    EXECUTION = enum.auto()  # speed and memory; it gives way where it cannot be used
    LAYOUT = enum.auto()  # it gives way too, and whenever the flags give any parallel size
    LAUNCH = enum.auto()  # never inherited


@dataclasses.dataclass(frozen=True)
class FlagSpec:
    """What `flag` was given."""

    help: str
    choices: Sequence[str] | None
    aliases: Sequence[str]
    off: Sequence[str]
    at_least: float | None
    below: float | None
    scope: Scope | None

    def allows(self, value: object) -> bool:
        if self.choices:
            return value in self.choices
        if not isinstance(value, int | float):
            return True
        is_too_small = self.at_least is not None and value < self.at_least
        is_too_large = self.below is not None and value >= self.below
        return not (is_too_small or is_too_large)


def flag(
    default: Value,
    help: str,
    *,
    choices: Sequence[str] | None = None,
    aliases: Sequence[str] = (),
    off: Sequence[str] = (),
    at_least: float | None = None,
    below: float | None = None,
    scope: Scope | None = None,
) -> Value:
    """A dataclass field that is also the flag `--field-name`.

    The annotation gives the flag's type: a `bool` takes no value and a `tuple[T, ...]` takes several.
    `off` lists the spellings that make a `bool` false. `at_least` and `below` bound a number.
    Without a `scope`, it has its config's `usual_scope`.
    """
    spec = FlagSpec(
        help=help, choices=choices, aliases=aliases, off=off, at_least=at_least, below=below, scope=scope
    )
    return dataclasses.field(default=default, metadata={"flag": spec})


class Freezable:
    """A config can be written to while it is being resolved, and never after `make_frozen`."""

    usual_scope: ClassVar[Scope] = Scope.RUN

    def make_frozen(self) -> None:
        vars(self)["_is_frozen"] = True

    def __setattr__(self, name: str, value: object) -> None:
        if "_is_frozen" in vars(self):
            raise dataclasses.FrozenInstanceError(
                f"cannot set {name}; RunConfig.with_fields makes a changed copy"
            )
        super().__setattr__(name, value)


def flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def spelling(field: dataclasses.Field[object]) -> str:
    """The flag that moves this field from its default."""
    return field.metadata["flag"].off[0] if field.default is True else flag_name(field.name)


def as_flags(config: Freezable) -> list[str]:
    """The words that give a config's fields, without those that are at their defaults."""
    words = []
    for name, (field, _) in _typed_fields(type(config)).items():
        value = getattr(config, name)
        if "flag" not in field.metadata or value == field.default:
            continue
        if isinstance(value, bool):
            words.append(flag_name(name) if value else field.metadata["flag"].off[0])
        elif isinstance(value, tuple):
            words += [flag_name(name), *map(str, value)]
        else:
            words.append(f"{flag_name(name)}={value}")
    return words


class Parser(argparse.ArgumentParser):
    """An argument parser that raises `UserError` and by default never guesses from a prefix."""

    def __init__(
        self,
        prog: str | None = None,
        *,
        usage: str | None = None,
        description: str | None = None,
        epilog: str | None = None,
        add_help: bool = True,
        allow_abbrev: bool = False,
    ) -> None:
        super().__init__(
            prog,
            usage=usage,
            description=description,
            epilog=epilog,
            add_help=add_help,
            allow_abbrev=allow_abbrev,
        )

    @property
    def flags(self) -> set[str]:
        """Every spelling that it takes."""
        return set(self._option_string_actions)

    def error(self, message: str) -> NoReturn:
        raise UserError(message)

    def parse_args(self, args: Sequence[str] | None = None) -> argparse.Namespace:  # type: ignore[override]
        parsed = super().parse_args(args)
        for name, value in vars(parsed).items():
            expanded = list(map(expand_home, value)) if isinstance(value, list) else expand_home(value)
            setattr(parsed, name, expanded)
        return parsed


def expand_home(value: Value) -> Value:
    """A shell leaves the ~ of `--flag=~/path` alone. What really lies under a folder named ~ is still found."""
    if not (isinstance(value, str | Path) and re.match(r"~[\w.-]*/", str(value))):
        return value
    expanded = os.path.expanduser(str(value))
    is_literal = any(
        os.path.exists(f"{value}{end}") and not os.path.exists(expanded + end) for end in ("", ".idx")
    )
    return value if is_literal else type(value)(expanded)


def add_flags(parser: argparse.ArgumentParser, config_type: type) -> None:
    """Adds a group of flags, titled by the first line of the dataclass's docstring, and described by any lines
    that follow it without a blank one.

    A flag that is not given stays out of the namespace, so a caller can tell it from an explicit default.
    """
    opening = inspect.cleandoc(config_type.__doc__ or "").partition("\n\n")[0]
    title, _, description = opening.partition("\n")
    group = parser.add_argument_group(title.rstrip("."), description or None)
    for field, hint in _typed_fields(config_type).values():
        if "flag" not in field.metadata:
            continue
        kind = _without_none(hint)
        if kind is bool:
            _add_switch(group, field)
        else:
            _add_option(group, field, kind)


def build(config_type: type[Config], values: FlagValues) -> Config:
    """Builds a config from the entries of `values` that name its fields; the rest keep their defaults."""
    fields = _typed_fields(config_type)
    return config_type(**{name: as_field(value) for name, value in values.items() if name in fields})


def as_field(value: object) -> object:
    """A config holds several values as a tuple, where argparse and JSON give a list."""
    return tuple(value) if isinstance(value, list) else value


def as_json(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value


def checked(record_type: type, values: FlagValues) -> FlagDict:
    """Those of the values that are the dataclass's fields. It is for values that no parser has seen.

    One of another type than its field's is a `TypeError`, and one that its flag would refuse a `ValueError`.
    """
    chosen = {}
    for name, (field, hint) in _typed_fields(record_type).items():
        if name not in values:
            continue
        value = values[name]
        if typing.get_origin(hint) is tuple and isinstance(value, list | tuple):
            value = tuple(value)
            for item in value:
                _check_item(field, typing.get_args(hint)[0], item)
        else:
            _check_item(field, hint, value)
        chosen[name] = value
    return chosen


def _check_item(field: dataclasses.Field[object], hint: object, value: object) -> None:
    options = typing.get_args(hint) if isinstance(hint, types.UnionType) else (hint,)
    allowed = tuple(typing.get_origin(option) or option for option in options)
    if float in allowed:
        allowed += (int,)
    if not isinstance(value, allowed):
        raise TypeError(f"{field.name} is {value!r}")
    spec = field.metadata.get("flag")
    if spec is not None and value != field.default and not spec.allows(value):
        raise ValueError(f"{flag_name(field.name)} {value} is not supported")


class _TypedField(typing.NamedTuple):
    field: dataclasses.Field[object]
    hint: type


_TYPED_FIELDS: dict[type, dict[str, _TypedField]] = {}


def _typed_fields(record_type: type) -> dict[str, _TypedField]:
    """Cached, since `plan` builds thousands of configs."""
    if record_type not in _TYPED_FIELDS:
        hints = typing.get_type_hints(record_type)
        _TYPED_FIELDS[record_type] = {
            field.name: _TypedField(field, hints[field.name]) for field in dataclasses.fields(record_type)
        }
    return _TYPED_FIELDS[record_type]


def _add_switch(group: argparse._ArgumentGroup, field: dataclasses.Field[object]) -> None:
    spec: FlagSpec = field.metadata["flag"]
    name = flag_name(field.name)
    text = spec.help.replace("%", "%%")
    add = functools.partial(group.add_argument, dest=field.name, default=argparse.SUPPRESS)
    if field.default is not True:
        add(name, *spec.aliases, action="store_true", help=text)
        text = f"undo {name}"
    if spec.off:
        add(*spec.off, action="store_false", help=text)


def _add_option(group: argparse._ArgumentGroup, field: dataclasses.Field[object], kind: type) -> None:
    spec: FlagSpec = field.metadata["flag"]
    takes_several = typing.get_origin(kind) is tuple
    if takes_several:
        kind = typing.get_args(kind)[0]
    text = spec.help.replace("%", "%%")
    # A default that the flag would refuse only stands for "left out".
    if field.default not in (None, (), "") and not (spec.at_least and field.default == 0):
        defaults = field.default if isinstance(field.default, tuple) else [field.default]
        text += f" (default: {' '.join(map(str, defaults))})"
    group.add_argument(
        flag_name(field.name),
        *spec.aliases,
        dest=field.name,
        default=argparse.SUPPRESS,
        nargs="+" if takes_several else None,
        type=functools.partial(_convert, kind, spec),
        choices=spec.choices,
        metavar=None if spec.choices else _METAVARS.get(kind, "TEXT"),
        help=text,
    )


def _without_none(hint: type) -> type:
    if type(None) in typing.get_args(hint):
        return next(kind for kind in typing.get_args(hint) if kind is not type(None))
    return hint


def _convert(kind: type, spec: FlagSpec, text: str) -> object:
    try:
        value = kind(text)
    except ValueError:
        wanted = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}") from None
    if kind is float and not math.isfinite(value):
        raise argparse.ArgumentTypeError(f"{text!r} is not a finite number")
    if spec.at_least is not None and value < spec.at_least:
        raise argparse.ArgumentTypeError(f"got {text}, but it must be at least {spec.at_least}")
    if spec.below is not None and value >= spec.below:
        raise argparse.ArgumentTypeError(f"got {text}, but it must be below {spec.below}")
    return value
