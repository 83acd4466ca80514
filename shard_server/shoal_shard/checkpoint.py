"""Finds tensors by name in a folder of safetensors files, and reads only the part that is asked for."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from shoal_proto.errors import StartupError
from shoal_proto.model import WEIGHTS_FILE, read_weights_index
from shoal_shard.split import Piece

FLOAT_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_DTYPES = FLOAT_DTYPES | {
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
}
_ONE_OF_A_STACK = re.compile(r"(?P<stack>.+)\.(?P<index>\d+)\.weight(?P<suffix>\w*)")


@dataclass(frozen=True)
class _Entry:
    file: Path
    first_byte: int
    num_bytes: int
    shape: tuple[int, ...]
    dtype: str
    # The name in the file: for one matrix of a stack, the stack's.
    name: str

    def mapped(self) -> Tensor:
        """safetensors would map the whole file, which Linux refuses if that is larger than the host's memory."""
        dtype = _DTYPES[self.dtype]
        if not self.num_bytes:
            return torch.empty(self.shape, dtype=dtype)
        raw = torch.from_numpy(np.memmap(self.file, np.uint8, "c", self.first_byte, self.num_bytes))
        return (raw.clone() if self.first_byte % dtype.itemsize else raw).view(dtype).view(self.shape)


class Checkpoint:
    """A tensor `experts` or `experts.weight` that stacks matrices also gives each one, as `experts.3.weight`."""

    def __init__(self, folder: Path) -> None:
        file_of = read_weights_index(folder)
        self._entries = {
            name: entry
            for file in ([WEIGHTS_FILE] if file_of is None else sorted(set(file_of.values())))
            for name, entry in _read_header(folder / file).items()
            # transformers also loads a tensor that the index omits.
            if file_of is None or file_of.get(name, file) == file
        }
        # The names in the files of which any part has been read.
        self.read_names: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return self._find(name) is not None

    def __iter__(self) -> Iterator[str]:
        """The names in the files."""
        return iter(self._entries)

    def dtype(self, apart: Collection[str] = ()) -> torch.dtype:
        """The precision that holds every dense matrix exactly, but for the modules that are held `apart`.

        The files decide, since configs are often wrong.
        """
        matrices = (
            entry
            for name, entry in self._entries.items()
            if name.endswith((".weight", "_proj"))
            and len(entry.shape) > 1
            and name.removesuffix(".weight") not in apart
        )
        found = {FLOAT_DTYPES[matrix.dtype] for matrix in matrices if matrix.dtype in FLOAT_DTYPES}
        return found.pop() if len(found) == 1 else torch.float32

    def shape(self, name: str) -> tuple[int, ...]:
        return self._entry(name).shape

    def matrix_shape(self, name: str) -> tuple[int, ...]:
        if len(shape := self.shape(name)) != 2:
            raise StartupError(f"{name} has the shape {list(shape)}, which is not that of a matrix.")
        return shape

    def stored_as(self, name: str) -> str | None:
        """The tensor's type as safetensors names it, or None if there is no such tensor."""
        return entry.dtype if (entry := self._find(name)) else None

    def get_stored_name(self, name: str) -> str:
        return self._entry(name).name

    def differ(self, first: str, second: str) -> bool:
        """Whether the files hold both tensors, with different values."""
        if first not in self or second not in self:
            return False
        return not torch.equal(*(self.read(name, self.shape(first), ()) for name in (first, second)))

    def read(
        self, name: str, shape: tuple[int, ...], part: tuple[slice | None, ...], dtypes: Collection[str] = FLOAT_DTYPES
    ) -> Tensor:
        """A view of the file. It is mapped anew for each tensor, so its pages leave this process when the view does."""
        entry = self._entry(name)
        if entry.shape != shape:
            raise StartupError(f"{name} has the shape {list(entry.shape)}, but config.json implies {list(shape)}.")
        if entry.dtype not in _DTYPES.keys() & dtypes:
            raise StartupError(f"{name} is stored as {entry.dtype}, not as {' or '.join(sorted(dtypes))}.")
        self.read_names.add(entry.name)
        return entry.mapped()[part]

    def read_weight(self, piece: Piece, dtypes: Collection[str] = FLOAT_DTYPES) -> Tensor:
        return self.read(f"{piece.module}.weight", (piece.outputs, piece.inputs), (piece.rows, piece.columns), dtypes)

    def _entry(self, name: str) -> _Entry:
        if (entry := self._find(name)) is None:
            raise StartupError(f"The checkpoint has no tensor named {name}.")
        return entry

    def _find(self, name: str) -> _Entry | None:
        if name in self._entries or not (one := _ONE_OF_A_STACK.fullmatch(name)):
            return self._entries.get(name)
        for form in (r"\g<stack>.weight\g<suffix>", r"\g<stack>\g<suffix>"):
            stack, index = self._entries.get(one.expand(form)), int(one["index"])
            if stack and len(stack.shape) == 3 and index < stack.shape[0]:
                size = stack.num_bytes // stack.shape[0]
                return replace(stack, first_byte=stack.first_byte + index * size, num_bytes=size, shape=stack.shape[1:])
        return None


def split_tensor_name(name: str) -> tuple[str, str]:
    """Into a module's name and the rest, such as `weight`, `qzeros` or `weight.absmax`."""
    *module, leaf = re.split(r"\.(?=weight\.|[^.]*$)", name, maxsplit=1)
    return "".join(module), leaf


def _read_header(path: Path) -> dict[str, _Entry]:
    try:
        # This checks the header against the file, but does not tell where a tensor lies.
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except (OSError, SafetensorError) as error:
        raise StartupError(f"The weight file {path} is missing or damaged: {error}") from error
    header.pop("__metadata__", None)
    return {
        name: _Entry(path, start + first, end - first, tuple(each["shape"]), each["dtype"], name)
        for name, each in header.items()
        for first, end in [each["data_offsets"]]
    }
