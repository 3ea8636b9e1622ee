"""Measures what every module takes and gives, forward and backward, in the order of execution.

Module backward hooks would add nodes to the graph, which forbids in-place operations and reorders sums. So each
autograd node is instead claimed by the module whose own code made it, and is hooked as it is.
"""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.hooks import RemovableHandle

from . import _hooks
from ._batch import Batch, name_arguments
from ._subject import Subject
from ._tensors import Measure, dtype_name, is_measurable, tensors_in

# A long generation makes millions of calls.
_MOST_CALLS = 20_000
# Their backward only rearranges a gradient.
_VIEWS = ("View", "UnsafeView", "Reshape", "TBackward", "Transpose", "Permute", "Squeeze", "Unsqueeze", "Alias")


@dataclass
class Site:
    """A module, or with no name the code outside the model."""

    module: str | None
    kind: str
    depth: int

    def to_json(self, phase: str) -> dict[str, Any]:
        return {"phase": phase, "module": self.module, "class": self.kind, "depth": self.depth}


@dataclass
class Forward:
    site: Site
    inputs: list[tuple[str, Measure, str | None]]
    """Each with its name and the autograd node that made it."""
    outputs: list[tuple[str, Measure, str | None]] = field(default_factory=list)
    time: int = 0

    def measures(self) -> Iterator[Measure]:
        return (measure for _, measure, _ in self.inputs + self.outputs)

    def to_json(self) -> dict[str, Any]:
        def side(tensors: list[tuple[str, Measure, str | None]]) -> list[dict[str, Any]]:
            return [
                {"name": name, **measure.to_json(), **({"op": op} if measure.non_finite else {})}
                for name, measure, op in tensors
            ]

        return {**self.site.to_json("forward"), "inputs": side(self.inputs), "outputs": side(self.outputs)}


@dataclass(eq=False)
class Node:
    """An autograd node, without the tensors that it keeps alive. `None` among its targets is a leaf."""

    owner: Backward
    op: str
    is_view: bool
    targets: list[Node | None] = field(default_factory=list)
    ends: list[tuple[Backward, int]] = field(default_factory=list)
    """The calls whose result it made, innermost first, each with which of its outputs that is."""
    spoils_leaf: bool = False

    def passes_on(self) -> bool:
        """Whether a non-finite gradient went from here all the way to a leaf."""
        return any(it is None or it.passes_on() for it in self.targets) if self.is_view else self.spoils_leaf


@dataclass
class Gradient:
    time: int
    measure: Measure
    target: Node | None
    maker: Node | None
    """`None` for a gradient that arrives at a module's result."""

    @property
    def is_absorbed(self) -> bool:
        """Whether its non-finite values stopped short of every leaf, as a ReLU stops those where it was off."""
        return self.target is not None and not self.target.passes_on()

    def to_json(self) -> dict[str, Any]:
        made = {"op": self.maker.op} if self.maker else {}
        return {**self.measure.to_json(), **made, **({"absorbed": self.is_absorbed} if self.measure.non_finite else {})}


@dataclass(eq=False)
class Backward:
    site: Site
    gradients: list[Gradient] = field(default_factory=list)

    def measures(self) -> Iterator[Measure]:
        return (gradient.measure for gradient in self.gradients)

    @property
    def time(self) -> int:
        """When it first saw a non-finite gradient, or else when it began."""
        return (_first_bad(self.gradients) or self.gradients)[0].time

    def to_json(self) -> dict[str, Any]:
        made = [gradient for gradient in self.gradients if gradient.maker]
        largest = {it.measure.dtype: it for it in sorted(made, key=lambda it: max(-it.measure.low, it.measure.high))}
        return {
            **self.site.to_json("backward"),
            "inputs": [gradient.to_json() for gradient in self.gradients if not gradient.maker],
            "outputs": [gradient.to_json() for gradient in _first_bad(made) or largest.values()],
        }


def _measure(tensor: Tensor) -> Measure:
    # The search for the operation at fault must not follow these.
    with _disable_current_modes():
        return Measure(tensor)


def _first_bad(gradients: list[Gradient]) -> list[Gradient]:
    return sorted((it for it in gradients if it.measure.non_finite), key=lambda it: it.is_absorbed)[:1]


@dataclass
class _Frame:
    module: nn.Module
    forward: Forward | None
    backward: Backward
    started: int


class _Stack(threading.local):
    def __init__(self) -> None:
        self.frames: list[_Frame] = []


class Trace:
    def __init__(self, subject: Subject) -> None:
        self.batch = Batch()
        self.autocasts: set[str] = set()
        self.dropped = 0
        self._subject = subject
        self._names: dict[int, str] = {}
        self._calls: list[Forward | Backward] = []
        self._handles: list[RemovableHandle] = []
        self._stack = _Stack()
        self._clock = itertools.count()
        self._measured: dict[int, tuple[weakref.ref[Tensor], int, int, Measure]] = {}
        self._key = object()
        self._is_on = False

    def start(self) -> None:
        enter, leave = _hooks.Hook(self._enter), _hooks.Hook(self._leave)
        for name, module in self._subject.modules():
            self._names[id(module)] = name
            self._handles += _hooks.around(module, enter, leave)
        self._is_on = True

    def stop(self) -> None:
        self._is_on = False
        _hooks.remove(self._handles)

    def claim_rest(self, roots: Iterable[Tensor]) -> None:
        """Takes in the nodes that no module made: the loss, or what a checkpointed function does between modules."""
        if self._is_on:
            self._claim(roots, self._outside())

    def calls(self) -> list[Forward | Backward]:
        """In order, once it is worked out which non-finite gradients reached a leaf."""
        gradients = [it for call in self._calls if isinstance(call, Backward) for it in call.gradients]
        for gradient in sorted(gradients, key=lambda it: -it.time):
            if gradient.maker and gradient.measure.non_finite and not gradient.is_absorbed:
                gradient.maker.spoils_leaf = True
        return sorted(self._calls, key=lambda call: call.time)

    def has_non_finite(self) -> bool:
        """Whether anything was NaN or infinite, leaving out minus infinity, which masks are made of."""
        return any(any(measure.counts[:2]) for call in self._calls for measure in call.measures())

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        frames, is_rerun = self._stack.frames, _hooks.in_backward()
        if not frames and not is_rerun:
            self._make_room()
        if not self._is_on or id(module) not in self._names:
            return
        arguments: dict[str, Any] = {**{str(at): value for at, value in enumerate(args)}, **kwargs}
        if not frames and not is_rerun:
            arguments = name_arguments(None, module, args, kwargs)
            with _disable_current_modes():
                self.batch.add(arguments)
        inputs = list(tensors_in(arguments))
        for device_type in {tensor.device.type for _, tensor in inputs}:
            if dtype := _hooks.autocast_of(device_type):
                self.autocasts.add(dtype_name(dtype))

        caller = frames[-1].backward if frames else self._outside()
        self._claim((tensor for _, tensor in inputs), caller)
        depth = caller.site.depth + (caller.site.module is not None)
        site = Site(self._names[id(module)], type(module).__name__, depth)
        forward = None if is_rerun else Forward(site, self._measure(inputs, since=0))
        frames.append(_Frame(module, forward, Backward(site), next(self._clock)))

    def _leave(self, module: nn.Module, *rest: Any) -> None:
        frames = self._stack.frames
        if not frames or frames[-1].module is not module:
            return
        frame, outputs = frames.pop(), list(tensors_in(rest[-1]))
        self._claim((tensor for _, tensor in outputs), frame.backward)
        for _, tensor in outputs:
            function: Any = tensor.grad_fn
            if function is not None:
                node = function.metadata[self._key]
                if not node.ends:
                    function.register_prehook(functools.partial(self._arrive, node))
                node.ends.append((frame.backward, tensor.output_nr))
        if frame.forward is not None:
            # A custom kernel may write to an input without raising its version.
            frame.forward.outputs = self._measure(outputs, since=frame.started)
            frame.forward.time = next(self._clock)
            self._calls.append(frame.forward)
        if not frames:
            self._measured.clear()

    def _measure(self, tensors: list[tuple[str, Tensor]], since: int) -> list[tuple[str, Measure, str | None]]:
        """Reuses measures taken from time `since` on: one module's output is the next one's input."""
        found = []
        for name, tensor in tensors:
            if is_measurable(tensor):
                is_versioned = not tensor.is_inference()
                known = self._measured.get(id(tensor)) if is_versioned else None
                if known and known[1] == tensor._version and known[2] >= since and known[0]() is tensor:
                    measure = known[3]
                else:
                    measure = _measure(tensor)
                    if is_versioned:
                        self._measured[id(tensor)] = weakref.ref(tensor), tensor._version, next(self._clock), measure
                found.append((name, measure, None if tensor.grad_fn is None else type(tensor.grad_fn).__name__))
        return found

    def _outside(self) -> Backward:
        """Who owns code that no running module holds: in a rerun, the owner of the checkpointed part."""
        running: Any = torch._C._current_autograd_node()
        node: Node | None = running.metadata.get(self._key) if running is not None else None
        return node.owner if node else Backward(Site(None, "", 0))

    def _claim(self, tensors: Iterable[Tensor], owner: Backward) -> None:
        """Gives `owner` every node behind these tensors that has no owner yet."""
        unlinked: list[tuple[Any, Node]] = []

        def node_of(function: Any) -> Node | None:
            # A leaf's node outlives the step.
            if function is None or type(function).__name__ == "AccumulateGrad":
                return None
            if (node := function.metadata.get(self._key)) is None:
                kind = type(function)
                is_view = kind.__name__.startswith(_VIEWS) and kind.__module__ == "builtins"
                node = function.metadata[self._key] = Node(owner, kind.__name__, is_view)
                unlinked.append((function, node))
            return node

        for tensor in tensors:
            node_of(tensor.grad_fn)
        while unlinked:
            function, node = unlinked.pop()
            node.targets = [node_of(earlier) for earlier, _ in function.next_functions]
            if not node.is_view:
                function.register_hook(functools.partial(self._make, node))

    def _arrive(self, node: Node, gradients: tuple[Tensor | None, ...]) -> None:
        measures = {output: self._measure_gradient(gradients[output]) for output in {at for _, at in node.ends}}
        for call, output in reversed(node.ends):
            self._add(call, measures[output], node, None)

    def _make(self, node: Node, gradients: tuple[Tensor | None, ...], _: object) -> None:
        for gradient, target in zip(gradients, node.targets, strict=False):
            self._add(node.owner, self._measure_gradient(gradient), target, node)

    def _measure_gradient(self, gradient: Tensor | None) -> Measure | None:
        return _measure(gradient) if self._is_on and gradient is not None and is_measurable(gradient) else None

    def _add(self, call: Backward, measure: Measure | None, target: Node | None, maker: Node | None) -> None:
        if measure is not None:
            if not call.gradients:
                self._calls.append(call)
            call.gradients.append(Gradient(next(self._clock), measure, target, maker))

    def _make_room(self) -> None:
        """Keeps the first calls that are not finite or, so far as there are none, the latest."""
        if len(self._calls) > _MOST_CALLS and self._is_on:
            if self.has_non_finite():
                self._is_on = False
            else:
                self.dropped += len(self._calls)
                self._calls.clear()
