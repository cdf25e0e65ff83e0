"""Reads a pickle as plain data. Nothing that it names is imported, looked up or called.

Megatron's checkpoints pickle whatever their trainer held: enums, NumPy arrays, classes of other
packages. A list of allowed classes would refuse many honest ones, so every class is replaced instead.
"""

import io
import pickle
from collections.abc import Iterable
from typing import Any


class Inert:
    """Stands in for an object: the name of its class or factory, and the data it would be built from."""

    name = ""
    args: tuple[Any, ...]
    state: Any
    entries: dict[Any, Any]

    def __new__(cls, *args: Any, **_: Any) -> "Inert":
        # Pickles skip `__init__`.
        self = super().__new__(cls)
        self.args, self.state, self.entries = args, None, {}
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def extend(self, values: Iterable[Any]) -> None:
        self.entries.update(enumerate(values, len(self.entries)))

    def __call__(self, *args: Any) -> "Inert":
        return type(self)(*args)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Inert]:
        return type("Inert", (Inert,), {"name": f"{module}.{name}"})

    def persistent_load(self, identifier: Any) -> Any:
        return identifier


def read_pickle(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()


def as_dict(value: Any) -> dict[Any, Any]:
    """The items of a dict or an ordered dict, or the attributes of any other object."""
    if isinstance(value, Inert):
        if value.entries or value.name.endswith("OrderedDict"):
            return value.entries
        if not isinstance(value.state, dict):
            raise TypeError(f"found a call of {value.name}, which was not run, in place of data")
        return value.state
    if not isinstance(value, dict):
        raise TypeError(f"found {type(value).__name__} in place of a dict")
    return value


def as_sizes(value: Any) -> tuple[int, ...]:
    """The numbers of a tuple or a `torch.Size`."""
    sizes = tuple(value.args[0] if isinstance(value, Inert) else value)
    if not all(isinstance(size, int) and size >= 0 for size in sizes):
        raise ValueError(f"{sizes} is not a shape")
    return sizes
