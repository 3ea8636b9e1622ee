"""Writes safetensors a tensor at a time. The library's writer needs a whole file's tensors on the host at once."""

from __future__ import annotations

import ctypes
import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from ._tensors import dtype_name, is_plain, size_of

_CODES = {
    "bool": "BOOL",
    "uint8": "U8",
    "int8": "I8",
    "int16": "I16",
    "int32": "I32",
    "int64": "I64",
    "float16": "F16",
    "bfloat16": "BF16",
    "float32": "F32",
    "float64": "F64",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}


def is_storable(tensor: Tensor) -> bool:
    return dtype_name(tensor.dtype) in _CODES and (tensor.is_sparse or is_plain(tensor))


def on_host(tensor: Tensor, copy: bool) -> Tensor:
    """The values in row-major order in host memory."""
    values = tensor.detach().as_subclass(Tensor) if not tensor.is_sparse else tensor.detach().to_dense()
    return values.to("cpu", memory_format=torch.contiguous_format, copy=copy).resolve_conj().resolve_neg().contiguous()


def write(path: Path, tensors: Mapping[str, Tensor]) -> None:
    header, end = {}, 0
    for name, tensor in tensors.items():
        start, end = end, end + size_of(tensor)
        header[name] = {"dtype": _CODES[dtype_name(tensor.dtype)], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.values():
            values = on_host(tensor, copy=False)
            file.write(memory_of(values))


def read(path: Path) -> Iterator[tuple[str, Tensor]]:
    """The tensors of a file that `write` made."""
    dtypes = {code: name for name, code in _CODES.items()}
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        for name, entry in header.items():
            values = torch.empty(entry["shape"], dtype=getattr(torch, dtypes[entry["dtype"]]), device="cpu")
            file.readinto(memory_of(values))
            yield name, values


def memory_of(values: Tensor) -> ctypes.Array[ctypes.c_char]:
    # NumPy, the usual way to a tensor's bytes, is optional for PyTorch.
    return (ctypes.c_char * size_of(values)).from_address(values.data_ptr())
