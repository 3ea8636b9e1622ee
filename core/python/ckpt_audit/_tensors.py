"""Finds the tensors in nested values, and measures them."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

_DEEPEST = 6
# Counting makes temporaries several times the size of what is counted.
_PIECE = 1 << 25
# Where a call for each tensor costs little. Elsewhere one kernel takes the norms of many.
_SUMMED_ON = {"cpu"}


def is_plain(tensor: Tensor) -> bool:
    """Whether its values are in memory of its own, as those of meta, nested, sharded or packed tensors are not."""
    return (
        tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
        and not torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def is_measurable(tensor: Tensor) -> bool:
    is_float = tensor.is_floating_point() and "float4" not in str(tensor.dtype) or tensor.is_complex()
    return is_float and is_plain(tensor) and tensor.numel() > 0


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def tensors_in(value: object, name: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Each tensor in tuples, lists, dicts and dataclasses, with its dotted path."""
    children: Iterable[tuple[object, object]]
    if isinstance(value, Tensor):
        yield name, value
        return
    if depth == _DEEPEST:
        return
    if isinstance(value, Mapping):
        children = value.items()
    elif isinstance(value, (tuple, list)):
        children = zip(getattr(value, "_fields", range(len(value))), value, strict=False)
    elif dataclasses.is_dataclass(value):
        children = ((field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value))
    else:
        return
    for key, child in children:
        yield from tensors_in(child, f"{name}.{key}" if name else str(key), depth + 1)


class Measure:
    """A tensor's range over its finite values, and its counts of the others.

    They are read from the device at once. A NaN often ends in a device-side assert, after which nothing can be.
    """

    __slots__ = ("dtype", "shape", "low", "high", "counts")

    def __init__(self, tensor: Tensor) -> None:
        self.dtype, self.shape = tensor.dtype, tuple(tensor.shape)
        self.counts = [0, 0, 0]

        values = tensor.detach().as_subclass(Tensor)
        values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
        values = values.float() if values.element_size() == 1 else values
        if not values.is_contiguous():
            # Most such tensors are transposed, and reading those in memory order saves a copy.
            values = values.permute(sorted(range(values.ndim), key=values.stride, reverse=True))
        self.low, self.high = (end.item() for end in torch.aminmax(values))
        if not (math.isfinite(self.low) and math.isfinite(self.high)):
            self.low, self.high = math.inf, -math.inf
            for piece in values.reshape(-1).split(_PIECE):
                self._add(piece)

    def _add(self, values: Tensor) -> None:
        self.low = min(self.low, values.nan_to_num(*[math.inf] * 3).amin().item())
        self.high = max(self.high, values.nan_to_num(*[-math.inf] * 3).amax().item())
        for at, is_kind in enumerate((torch.isnan, torch.isposinf, torch.isneginf)):
            self.counts[at] += int(is_kind(values).count_nonzero())

    @property
    def non_finite(self) -> int:
        return sum(self.counts)

    def to_json(self) -> dict[str, Any]:
        low, high = (self.low, self.high) if self.low <= self.high else (None, None)
        counts = dict(zip(("nan", "pos_inf", "neg_inf"), self.counts, strict=True))
        return {"dtype": dtype_name(self.dtype), "shape": self.shape, "min": low, "max": high, **counts}


def count_non_finite(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, int]:
    """How many NaN and infinite values there are in each tensor that has any."""
    return {name: count for name, tensor in tensors if is_measurable(tensor) and (count := Measure(tensor).non_finite)}


def all_finite(tensors: Iterable[Tensor]) -> bool:
    """Whether no value is NaN or infinite, in one pass and with one wait for each device."""
    by_device: dict[torch.device, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        by_device[tensor.device].append(tensor._values() if tensor.is_sparse else tensor)
    with torch.no_grad():
        for device, group in by_device.items():
            totals = [it.sum() for it in group] if device.type in _SUMMED_ON else torch._foreach_norm(group)
            # A total can overflow although every value is finite.
            looks_finite = torch.stack(list(totals)).isfinite().tolist()
            if count_non_finite((str(at), group[at]) for at, is_finite in enumerate(looks_finite) if not is_finite):
                return False
    return True
