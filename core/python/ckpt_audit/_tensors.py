"""Finds the tensors in nested values, and measures them."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

_DEEPEST = 6
_LONG_LIST = 64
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


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor that FSDP 2 or ZeRO 3 has split, or else the tensor."""
    attributes = getattr(tensor, "__dict__", {})
    part = attributes.get("ds_tensor", getattr(tensor, "_local_tensor", None))
    return tensor if part is None else part


def size_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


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


def mapped(value: Any, change: Callable[[Any], Any], kinds: Any = Tensor, depth: int = 0) -> Any:
    """The value in containers of its own, with each item of these `kinds` changed."""
    if isinstance(value, kinds):
        return change(value)
    if depth == _DEEPEST:
        return value
    if type(value) in (tuple, list):
        if len(value) > _LONG_LIST and isinstance(value[0], (int, float, str)):
            return value[:]
        return type(value)([mapped(item, change, kinds, depth + 1) for item in value])
    if type(value) is dict:
        return {key: mapped(item, change, kinds, depth + 1) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(mapped(item, change, kinds, depth + 1) for item in value)
    if isinstance(value, MutableMapping):
        copied = copy.copy(value)
        for key, item in list(value.items()):
            copied[key] = mapped(item, change, kinds, depth + 1)
        return copied
    if dataclasses.is_dataclass(type(value)) and any(tensors_in(value)):
        copied = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(copied, field.name, mapped(getattr(value, field.name, None), change, kinds, depth + 1))
        return copied
    return value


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
        if values.numel() == 0:
            self.low, self.high = math.inf, -math.inf
            return
        self.low, self.high = torch.stack(torch.aminmax(values)).tolist()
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


def looks_finite(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Flags that are true if no value is NaN or infinite. It takes one pass, and does not wait for a device.

    A total can overflow although every value is finite, so only `is_finite` can confirm a flag that is false.
    """
    alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for values in _values_of(tensors):
        alike[values.device, values.dtype].append(values)
    flags = []
    with torch.no_grad():
        for (device, _), group in alike.items():
            totals = [it.sum() for it in group] if device.type in _SUMMED_ON else torch._foreach_norm(group)
            flags.append(torch.stack(list(totals)).isfinite().all())
    return flags


def is_finite(tensors: Iterable[Tensor]) -> bool:
    return not any(Measure(values).non_finite for values in _values_of(tensors) if not all(looks_finite([values])))


def all_finite(tensors: Iterable[Tensor]) -> bool:
    tensors = list(tensors)
    return all(looks_finite(tensors)) or is_finite(tensors)


def _values_of(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    for tensor in tensors:
        if type(tensor) is not Tensor or tensor.is_sparse:
            tensor = tensor._values() if tensor.is_sparse else local(tensor)
            if not is_plain(tensor):
                continue
        if (tensor.is_floating_point() and tensor.element_size() > 1 or tensor.is_complex()) and tensor.numel():
            yield tensor
