"""What a loop did outside its modules, kept so that it can be done again.

An entry is one outermost call of a module, or one tensor operation between such calls. It holds the tensors that came
from elsewhere, and only names those that other entries made, so no activation stays alive for its sake.
"""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .. import _hooks
from .._lines import Place
from .._tensors import is_plain, mapped, size_of, tensors_in

MOST_BYTES = 256 << 20
"""Of a step's inputs, and again of the inputs of what has led to no gradient so far."""
_MOST_IDLE_CALLS = 16
_MOST_IDLE_ENTRIES = 4096
_LONGEST_CHAIN = 20_000
_SMALL_BYTES = 16 << 20
CPU = torch.device("cpu")


@dataclass(eq=False, slots=True)
class Entry:
    function: Callable[..., Any] | None
    """With a `module`, it is called with that first. `None` calls the module."""
    module: Callable[[], nn.Module | None] | None = None
    arguments: tuple[tuple[Any, ...], dict[str, Any]] | None = ((), {})
    """`None` once they have been let go."""
    is_call: bool = True
    changes_first: bool = False
    is_unseen: bool = False
    place: Place = Place()
    is_grad_enabled: bool = True
    autocasts: dict[str, torch.dtype] = field(default_factory=dict)
    random_states: dict[torch.device, Tensor] = field(default_factory=dict)
    is_training: bool | None = None
    has_adapters_off: bool = False
    sides: int = 1
    """2 if the batch has all chosen rows and then all rejected ones."""
    on_host: dict[str, Tensor] = field(default_factory=dict)
    """Copies of its ids, which outlive a device-side assert."""
    parents: list[Entry] = field(default_factory=list)
    has_gap: bool = False
    """Whether it took a tensor with a gradient that no entry made."""
    serial: int = 0
    size: int = 0
    step: int = 0
    chain: int = 0
    oldest: float = math.inf
    """The first entry that it needs among those that may be let go."""
    is_pinned: bool = False
    held: object = None
    """Its module once it is pinned, or before that what tells of the module's end."""
    has_gradient: bool = False

    def results(self, returned: object, args: tuple[Any, ...]) -> dict[str, Tensor]:
        """Its tensors by name, with those that it changed in place."""
        found = dict(tensors_in(returned))
        if self.changes_first:
            base = args[0]._base
            return found | {"changed": args[0]} | ({} if base is None else {"base": base})
        if self.is_unseen:
            shaped = [(name_by_shape(it), it) for it in found.values() if it.requires_grad]
            # Two of one shape cannot be told apart.
            return {name: it for name, it in shaped if [other for other, _ in shaped].count(name) == 1}
        # A module may return a distribution, or another object of its own.
        if self.is_call and not isinstance(returned, Tensor):
            holders = returned if isinstance(returned, (tuple, list)) else [returned]
            for at, holder in enumerate(holders):
                if not isinstance(holder, (Tensor, nn.Module, dict)):
                    found |= tensors_in(getattr(holder, "__dict__", None), f"@{at}")
        return found

    def constants(self) -> Iterator[Tensor]:
        found: list[Tensor | Slot] = []
        mapped(self.arguments, found.append, (Tensor, Slot))
        return (it for it in found if isinstance(it, Tensor))


class Slot:
    """A result of an entry. It has its `value` only if that is small, has no gradient and went into a module."""

    __slots__ = ("entry", "name", "value")

    def __init__(self, entry: Entry, name: str, value: Tensor | None = None) -> None:
        self.entry, self.name, self.value = entry, name, value


@dataclass
class Pass:
    """The entries that lead to one backward pass, in order."""

    entries: list[Entry]
    roots: list[tuple[Slot, Tensor | None]] = field(default_factory=list)
    """Each with the gradient that it was given, if any."""
    weight: float = 1.0
    has_gap: bool = False

    @staticmethod
    def ending_in(last: Iterable[Entry]) -> Pass:
        entries = sorted(_ancestors(last, lambda entry: True), key=lambda entry: entry.serial)
        return Pass(entries, has_gap=any(entry.has_gap for entry in entries))

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.entries)


class Tape:
    def __init__(self) -> None:
        self.devices = {CPU}
        self.latest: deque[Entry] = deque(maxlen=1)
        """The last entry with a gradient, until a backward pass begins."""
        self.latest_scalar: Slot | None = None
        """With its value, if that entry gave what may be a loss."""
        self._slots: dict[int, tuple[weakref.ref[Tensor], Slot]] = {}
        self._idle: deque[Entry] = deque()
        self._idle_bytes = self._idle_calls = 0
        self._unseen: deque[tuple[range, Entry]] = deque(maxlen=_MOST_IDLE_CALLS)
        self._let_go = -1
        self._serials = itertools.count()
        self._step = 0

    @property
    def has_accelerator(self) -> bool:
        return len(self.devices) > 1

    def begin(self, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any], is_random: bool) -> Entry:
        """Takes its arguments, and the state that it runs in."""
        self._make_room(entry.is_call)
        entry.serial, entry.step = next(self._serials), self._step
        entry.arguments = mapped((args, kwargs), lambda tensor: self._take(entry, tensor))
        if entry.changes_first and isinstance(first := entry.arguments[0][0], Tensor):
            entry.arguments = (first.clone(), *entry.arguments[0][1:]), entry.arguments[1]
        entry.is_grad_enabled = torch.is_grad_enabled()
        entry.autocasts = {it.type: dtype for it in self.devices if (dtype := _hooks.autocast_of(it.type))}
        if is_random:
            entry.random_states = {device: random_state(device) for device in self.devices}
        return entry

    def end(self, entry: Entry, returned: object, args: tuple[Any, ...]) -> None:
        scalar = None
        for name, tensor in entry.results(returned, args).items():
            if not isinstance(tensor, nn.Parameter):
                self.name(tensor, Slot(entry, name))
                if tensor.grad_fn is not None:
                    entry.has_gradient = True
                    scalar = scalar or (Slot(entry, name, tensor.detach()) if tensor.ndim == 0 else None)
        if entry.has_gradient:
            self.latest_scalar = scalar
            self.latest.append(entry)
            self.pin(entry)
        elif entry.size or entry.is_call:
            self._idle.append(entry)
            if isinstance(entry.module, weakref.ref):
                entry.held = weakref.ref(entry.module(), functools.partial(self._lose, entry.serial))
            self._idle_bytes += entry.size
            self._idle_calls += entry.is_call
            entry.oldest = min(entry.oldest, entry.serial)

    def end_unseen(self, entry: Entry, nodes: range) -> None:
        """For a call whose results are not shown. They are known later by the numbers of their autograd nodes."""
        entry.is_unseen = True
        self.end(entry, None, ())
        self._unseen.append((nodes, entry))

    def name(self, tensor: Tensor, slot: Slot) -> None:
        key, slots = id(tensor), self._slots
        slots[key] = weakref.ref(tensor, lambda _: slots.pop(key, None)), slot

    def forget(self, tensor: Tensor) -> None:
        self._slots.pop(id(tensor), None)

    def slot_of(self, tensor: Tensor) -> Slot | None:
        known = self._slots.get(id(tensor))
        if known is None or id(known[0]()) != id(tensor):
            return self._among_unseen(tensor) if self._unseen and tensor.grad_fn is not None else None
        entry = known[1].entry
        # A generator's output may serve its own step after the critic's. Anything older came from other weights.
        is_recent = entry.step == self._step or entry.step == self._step - 1 and tensor.requires_grad
        return known[1] if is_recent and entry.oldest > self._let_go and entry.chain < _LONGEST_CHAIN else None

    def _among_unseen(self, tensor: Tensor) -> Slot | None:
        for nodes, entry in self._unseen:
            if tensor.grad_fn._sequence_nr() in nodes and entry.arguments is not None:
                entry.has_gradient = True
                self.pin(entry)
                return Slot(entry, name_by_shape(tensor))
        return None

    def pin(self, entry: Entry) -> None:
        for ancestor in _ancestors([entry], lambda it: not it.is_pinned):
            ancestor.is_pinned, ancestor.oldest = True, math.inf
            ancestor.held = ancestor.module and ancestor.module()

    def backward_from(self, roots: list[Tensor], gradients: list[Tensor | None]) -> Pass:
        slots = [self.slot_of(root) for root in roots]
        known = [(slot, given) for slot, given in zip(slots, gradients, strict=True) if slot is not None]
        is_whole = len(known) == len(roots)
        found = Pass.ending_in([*(slot.entry for slot, _ in known), *([] if is_whole else self.latest)])
        found.roots = [(slot, None if given is None else given.detach()) for slot, given in known]
        found.has_gap |= not is_whole
        self.latest.clear()
        self.latest_scalar = None
        return found

    def loose_end(self) -> Pass | None:
        """What has been run since the last backward pass."""
        last = [*self.latest, *itertools.islice((it for it in reversed(self._idle) if it.is_call), 1)]
        entry = max((it for it in last if it.oldest > self._let_go), key=lambda it: it.serial, default=None)
        if entry is None:
            return None
        found, scalar = Pass.ending_in([entry]), self.latest_scalar
        found.roots = [(scalar, None)] if scalar is not None and scalar.entry is entry else []
        return found

    def next_step(self) -> None:
        self._step += 1
        self._unseen.clear()
        self.latest.clear()
        self.latest_scalar = None
        while self._idle:
            self._let_go_of_oldest()

    def _take(self, entry: Entry, tensor: Tensor) -> Tensor | Slot:
        if (slot := self.slot_of(tensor)) is not None:
            parent = slot.entry
            entry.parents.append(parent)
            entry.oldest, entry.chain = min(entry.oldest, parent.oldest), max(entry.chain, parent.chain + 1)
            is_kept = entry.is_call and not tensor.requires_grad and size_of(tensor) <= _SMALL_BYTES
            return Slot(parent, slot.name, tensor) if is_kept else slot
        if not tensor.is_meta:
            self.devices.add(tensor.device)
        if not isinstance(tensor, nn.Parameter) and is_plain(tensor):
            entry.size += size_of(tensor)
        if tensor.grad_fn is None:
            return tensor
        entry.has_gap = True
        return tensor.detach()

    def _lose(self, serial: int, _: object) -> None:
        self._let_go = max(self._let_go, serial)

    def _make_room(self, is_for_call: bool) -> None:
        while self._idle and (
            self._idle_bytes > MOST_BYTES
            or len(self._idle) > _MOST_IDLE_ENTRIES
            or is_for_call
            and self._idle_calls >= _MOST_IDLE_CALLS
        ):
            self._let_go_of_oldest()

    def _let_go_of_oldest(self) -> None:
        entry = self._idle.popleft()
        self._idle_bytes -= entry.size
        self._idle_calls -= entry.is_call
        self._lose(entry.serial, None)
        if not entry.is_pinned:
            entry.arguments, entry.parents, entry.on_host = None, [], {}


def name_by_shape(tensor: Tensor) -> str:
    return f"result of {tensor.ndim} dimensions ending in {list(tensor.shape[1:])}"


def _ancestors(last: Iterable[Entry], is_wanted: Callable[[Entry], bool]) -> set[Entry]:
    found: set[Entry] = set()
    waiting = list(last)
    while waiting:
        if (entry := waiting.pop()) not in found and is_wanted(entry):
            found.add(entry)
            waiting += entry.parents
    return found


def random_state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else getattr(torch, device.type).get_rng_state(device)


def set_random_states(states: dict[torch.device, Tensor]) -> None:
    for device, state in states.items():
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            getattr(torch, device.type).set_rng_state(state, device)
