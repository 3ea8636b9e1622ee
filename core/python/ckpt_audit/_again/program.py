"""Runs the entries of a pass again, on all of its rows or on some."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from .. import _hooks
from .._batch import Batch, name_arguments
from .._follow.recorder import require_probabilities
from .._follow.tape import Entry, Pass, Slot, set_random_states
from .._tensors import is_plain, mapped, tensors_in


@dataclass(frozen=True)
class Choice:
    """Some rows of a micro-batch, from 0."""

    rows: tuple[int, ...]
    repeats: bool = False
    """Whether to fill the batch with them, for code that has its size written in."""


@dataclass
class Ran:
    roots: list[tuple[Tensor, Tensor | None]]
    """What to go back from, each with its gradient."""
    outputs: list[Tensor]
    """What the last entry gave."""
    loose: list[Tensor]
    """Modules' results that led to the loss in a way that is not known."""

    @property
    def losses(self) -> list[Tensor]:
        return [root for root, _ in self.roots if root.numel() == 1]


class Stage(Protocol):
    def stand_in(self, tensor: Tensor) -> Tensor: ...
    def recast(self, tensor: Tensor) -> Tensor: ...
    def around_entry(self) -> contextlib.AbstractContextManager[None]: ...


def run(found: Pass, stage: Stage, choice: Choice | None, on_entry: Callable[[Entry], None]) -> Ran:
    """Runs the forward part."""
    results: dict[Entry, dict[str, Tensor]] = {}
    given: dict[int, Tensor] = {}
    size, sides = row_count(found), max((entry.sides for entry in found.entries), default=1)
    index = None
    if choice is not None:
        rows = [choice.rows[at % len(choice.rows)] for at in range(size)] if choice.repeats else choice.rows
        index = [side * size + row for side in range(sides) for row in rows]

    def resolve(value: Tensor | Slot) -> Tensor:
        if isinstance(value, Slot):
            return results[value.entry][value.name]
        if id(value) not in given:
            # These copies are no operations of the step.
            with _disable_current_modes():
                tensor = stage.stand_in(value)
                is_data = not isinstance(tensor, nn.Parameter) and tensor.shape[:1] == (size * sides,)
                given[id(value)] = tensor[index] if index is not None and is_data else tensor
        return given[id(value)]

    last_use = {parent: entry for entry in found.entries for parent in entry.parents}
    needed, loose = {slot.entry for slot, _ in found.roots}, []
    made: dict[str, Tensor] = {}
    for entry in found.entries:
        on_entry(entry)
        if entry.arguments is None:
            raise RuntimeError("its inputs were too large to keep")
        args, kwargs = mapped(entry.arguments, resolve, (Tensor, Slot))
        args, kwargs = mapped((args, kwargs), stage.recast) if entry.is_call else (args, kwargs)
        with _as_it_was(entry) as function, stage.around_entry():
            made = results[entry] = entry.results(function(*args, **kwargs), args)
        if entry.is_call and (found.has_gap or not found.roots):
            loose += [it for it in made.values() if it.grad_fn is not None and it.is_floating_point()]
        for parent in entry.parents:
            if last_use[parent] is entry and parent not in needed:
                results.pop(parent, None)
    roots = [(resolve(slot), None if gradient is None else resolve(gradient)) for slot, gradient in found.roots]
    return Ran(roots, [it for it in made.values() if it.is_floating_point()], loose)


@contextlib.contextmanager
def _as_it_was(entry: Entry) -> Iterator[Callable[..., Any]]:
    module = entry.module() if entry.module else None
    if entry.module and module is None:
        raise RuntimeError("a module that it called has been deleted")
    set_random_states(entry.random_states)
    with contextlib.ExitStack() as contexts:
        contexts.enter_context(torch.set_grad_enabled(entry.is_grad_enabled))
        for device_type in {"cpu", *entry.autocasts, *(device.type for device in entry.random_states)}:
            dtype = entry.autocasts.get(device_type)
            if dtype is not None or _hooks.autocast_of(device_type):
                contexts.enter_context(torch.autocast(device_type, dtype, enabled=dtype is not None))
        if module is not None and module.training != entry.is_training:
            for inner in module.modules():
                contexts.callback(setattr, inner, "training", inner.training)
                inner.training = bool(entry.is_training)
        if module is not None and entry.has_adapters_off:
            contexts.enter_context(module.disable_adapter())
        yield _callable(entry, module)


def _callable(entry: Entry, module: nn.Module | None) -> Callable[..., Any]:
    function: Any = entry.function

    def call(*args: Any, **kwargs: Any) -> Any:
        if module is not None:
            return module(*args, **kwargs) if function is None else function(module, *args, **kwargs)
        if getattr(function, "__name__", "") == "multinomial":
            require_probabilities(*args, **kwargs)
        return function(*args, **kwargs)

    return call


def row_count(found: Pass) -> int:
    """The first size that most of the first module's inputs have."""
    for entry in (it for it in found.entries if it.is_call):
        tensors = [it for _, it in tensors_in(_inputs(entry)) if it.ndim and not isinstance(it, nn.Parameter)]
        tensors = tensors or [it for earlier in Pass.ending_in([entry]).entries for it in _data(earlier)]
        if tensors:
            return Counter(len(it) for it in tensors if is_plain(it)).most_common(1)[0][0] // entry.sides
    return next((len(it) for entry in found.entries for it in _data(entry)), 0)


def data_of(found: Pass) -> list[Tensor]:
    return [tensor for entry in found.entries for tensor in _data(entry)]


def batch_of(passes: Iterable[Pass], is_device_lost: bool = False) -> Batch:
    """What the calls were given. The tensors that only the code after them took, such as labels, go with the last."""
    batch = Batch()
    for found in passes:
        calls = [entry for entry in found.entries if entry.is_call]
        named = [dict(entry.on_host) if is_device_lost and entry.on_host else _inputs(entry) for entry in calls]
        taken = {id(tensor) for _, tensor in tensors_in(named)}
        others = {id(it): it for entry in found.entries if not entry.is_call for it in _data(entry)}
        if others := {key: it for key, it in others.items() if key not in taken}:
            named = named or [{}]
            named[-1]["other"] = list(others.values())
        for arguments in named:
            batch.add(mapped(arguments, lambda it: it if it.is_cpu or not is_device_lost else None))
    return batch


def _data(entry: Entry) -> list[Tensor]:
    return [it for it in entry.constants() if it.ndim and not isinstance(it, nn.Parameter) and is_plain(it)]


def _inputs(entry: Entry) -> dict[str, Any]:
    args, kwargs = mapped(entry.arguments or ((), {}), lambda slot: slot.value, Slot)
    return name_arguments(entry.function, entry.module and entry.module(), args, kwargs)
