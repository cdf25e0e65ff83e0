"""The zip container of `torch.save`, read and written a band of rows at a time.

`torch.load` would unpickle a stranger's file and read all of it, and `torch.save` needs every tensor of
a file in memory at once. What is written here is read by `torch.load` with `weights_only=True`.
"""

import io
import math
import os
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

import torch

from megatron.trainer.checkpoint.pickles import Inert, as_sizes, read_pickle
from megatron.trainer.storage.files import Damaged, Segment, Sink, reading

DTYPES = {
    str(dtype): dtype
    for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.int8, torch.uint8)
}
_STORAGES = {
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
}
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and of the extra field
_ZIP64_FIELD_BYTES = 20
_PADDING_FIELD_BYTES = 4  # its name and its length, before the padding itself
_ALIGNMENT = 64  # of tensor data, for `torch.load(mmap=True)`


@dataclass(frozen=True)
class Extent:
    """Where a strided tensor lies in a file."""

    path: Path
    position: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]


class Archive:
    """One `torch.save` result, which is a whole file or `length` bytes of one. `value` is inert data."""

    def __init__(self, path: Path, start: int = 0, length: int | None = None) -> None:
        self.path = path
        self.records: dict[str, Segment] = {}
        with reading(path), open(path, "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            length = size if length is None else length
            if start + length > size:
                raise Damaged(f"{path} is truncated: it has {size} bytes, and needs {start + length}")
            window = _Window(file.fileno(), start, length)
            with zipfile.ZipFile(cast(IO[bytes], window)) as container:
                for info in container.infolist():
                    window.seek(info.header_offset)
                    lengths = _LOCAL_HEADER.unpack(window.read(_LOCAL_HEADER.size))
                    position = window.tell() + sum(lengths)
                    if info.compress_type != zipfile.ZIP_STORED or position + info.file_size > length:
                        raise ValueError(f"record {info.filename} is compressed or cut short")
                    name = info.filename.partition("/")[2]
                    self.records[name] = Segment(path, start + position, info.file_size, info.CRC)
            pickled = self.records["data.pkl"]
            # One wrong byte can make an unpickler ask for any amount of memory.
            _verify(pickled)
            self.value = read_pickle(os.pread(file.fileno(), pickled.length, pickled.start))

    def verify(self) -> None:
        for record in self.records.values():
            _verify(record)

    def extent(self, tensor: object) -> Extent:
        """Locates a tensor that was found in `value`."""
        with reading(self.path):
            if not isinstance(tensor, Inert):
                raise TypeError(f"found {type(tensor).__name__} in place of a tensor")
            factory = tensor.name
            args = tensor.args
            if factory.startswith("torch._utils._rebuild_parameter"):
                return self.extent(args[0])
            if factory == "torch._tensor._rebuild_from_type_v2":
                rebuild, _, args, *_ = args
                factory = rebuild.name
            if factory == "torch._utils._rebuild_tensor_v2":
                dtype = _STORAGES[args[0][1].name]
            elif factory == "torch._utils._rebuild_tensor_v3":
                dtype = DTYPES[args[6].name]
            else:
                raise TypeError(f"found a call of {factory}, which was not run, in place of a tensor")
            (_, _, key, *_), offset, sizes, steps, *_ = args  # the first is the storage's persistent id
            record = self.records[f"data/{key}"]
            (first,) = as_sizes([offset])
            shape = as_sizes(sizes)
            stride = as_sizes(steps)
            last = first + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
            if max(last + 1, math.prod(shape)) * dtype.itemsize > record.length:
                raise ValueError(f"a tensor of shape {list(shape)} is larger than its data")
            return Extent(
                self.path,
                position=record.start + first * dtype.itemsize,
                dtype=dtype,
                shape=shape,
                stride=stride,
            )


def _verify(record: Segment) -> None:
    if record.crc32:  # torch writes 0 when told to skip checksums
        record.verify()


class _Window(io.RawIOBase):
    """Part of a file, as a file of its own."""

    def __init__(self, descriptor: int, start: int, length: int) -> None:
        self._descriptor = descriptor
        self._start = start
        self._length = length
        self._position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._length}[whence]
        if position < 0:
            raise OSError("it is too short to be an archive")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._length - self._position)
        data = os.pread(self._descriptor, left if size < 0 else min(size, left), self._start + self._position)
        self._position += len(data)
        return data


@dataclass(frozen=True)
class Streamed:
    """A tensor to write, whose rows are produced only when their turn comes."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    bands: Callable[[], Iterable[torch.Tensor]]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def write_archive(sink: Sink, value: object) -> None:
    """Appends what `torch.save(value)` would, for a `value` with `Streamed` in place of tensors."""
    pickled = io.BytesIO()
    pickler = _Pickler(pickled)
    pickler.dump(value)
    stream = _Appender(sink)
    with zipfile.ZipFile(cast(IO[bytes], stream), "w") as container:
        for name, data in {"data.pkl": pickled.getvalue(), "byteorder": b"little", "version": b"3\n"}.items():
            container.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
        for key, tensor in enumerate(pickler.tensors):
            info = zipfile.ZipInfo(f"archive/data/{key}")
            large = tensor.nbytes > 1 << 30
            header = _LOCAL_HEADER.size + len(info.filename) + _PADDING_FIELD_BYTES
            if large:
                header += _ZIP64_FIELD_BYTES
            padding = -(stream.tell() + header) % _ALIGNMENT
            info.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
            with container.open(info, "w", force_zip64=large) as record:
                for band in tensor.bands():
                    record.write(bytes_of(band.detach().cpu().contiguous()))


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor."""
    return tensor.view(-1).view(torch.uint8).numpy().data


class _Appender:
    """Counts positions from the start of one archive. It cannot seek, so `zipfile` never goes back."""

    def __init__(self, sink: Sink) -> None:
        self.write = sink.write
        self._sink = sink
        self._start = sink.size

    def tell(self) -> int:
        return self._sink.size - self._start

    def flush(self) -> None:
        """The sink is flushed once, when it is closed."""


@dataclass(frozen=True)
class _Storage:
    key: str
    nbytes: int


class _Pickler(pickle.Pickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, protocol=2)  # the only one that `weights_only` reads
        self.tensors: list[Streamed] = []

    def reducer_override(self, value: object) -> tuple[Callable[..., object], tuple[object, ...]]:
        if not isinstance(value, Streamed):
            return NotImplemented
        storage = _Storage(str(len(self.tensors)), value.nbytes)
        self.tensors.append(value)
        stride = tuple(math.prod(value.shape[axis + 1 :]) for axis in range(len(value.shape)))
        offset = 0
        requires_grad = False
        hooks: OrderedDict[int, object] = OrderedDict()
        arguments = (storage, offset, value.shape, stride, requires_grad, hooks, value.dtype)
        return torch._utils._rebuild_tensor_v3, arguments

    def persistent_id(self, value: object) -> object:
        if isinstance(value, _Storage):
            return "storage", torch.UntypedStorage, value.key, "cpu", value.nbytes
        return None
