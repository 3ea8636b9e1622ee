"""Keeps, at little cost, what it takes to run a step's passes again under a trace."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import UserDict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from . import _hooks
from ._batch import name_arguments
from ._observer import MOST_MICRO_BATCHES
from ._safetensors import size_of
from ._subject import Subject
from ._tensors import is_plain, tensors_in
from ._trace import Trace

# For a step's inputs, and again for the gradients of its outputs.
_MOST_BYTES = 256 << 20


@dataclass
class _Call:
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    size: int
    micro_batch: int
    random_states: dict[torch.device, Tensor]
    autocasts: dict[str, torch.dtype]
    gradients: dict[str, Tensor] = field(default_factory=dict)
    """By the name of the output."""
    norms: dict[str, Tensor] = field(default_factory=dict)
    """In place of gradients that are too large to keep."""


class Passes:
    """The outermost calls into a model since the last step."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._devices = {it.device for it in subject.model.parameters() if not it.is_meta} | {torch.device("cpu")}
        self._calls: deque[_Call] = deque(maxlen=MOST_MICRO_BATCHES)
        self._running: list[tuple[nn.Module, _Call | None]] = []
        self._entered = {id(subject.model)}
        self._micro_batch = 0
        self._was_reached = False
        # Until the model has returned a tensor that can be followed.
        self._is_opaque = True
        self._input_bytes = self._gradient_bytes = 0
        # A loop may call parts of the model and never the whole, so all are hooked until a step has shown which.
        enter, leave = _hooks.Hook(self._enter), _hooks.Hook(self._leave)
        self._handles: dict[int, list[RemovableHandle]] = {
            id(module): _hooks.around(module, enter, leave) for _, module in subject.modules()
        }

    def end_backward(self) -> bool:
        """Says whether the backward pass that has ended may have gone through this model."""
        was_reached, self._was_reached = self._was_reached, False
        self._micro_batch += 1
        return was_reached or self._is_opaque

    def next_step(self) -> None:
        for unused in self._handles.keys() - self._entered if self._calls else ():
            _hooks.remove(self._handles.pop(unused))
        self._calls.clear()
        self._running.clear()
        self._input_bytes = self._gradient_bytes = 0

    def close(self) -> None:
        while self._handles:
            _hooks.remove(self._handles.popitem()[1])

    def copy_batch(self, trace: Trace) -> None:
        for call in self._calls:
            trace.batch.add(name_arguments(call.module, call.args, call.kwargs))

    def rerun(self, trace: Trace) -> None:
        """Runs the passes again with the same random numbers, and leaves gradients and buffers as they were."""
        # A forward pass that no gradient reached was no part of the step.
        calls = [call for call in self._calls if call.gradients or call.norms or self._is_opaque]
        with self._state_restored(), torch.enable_grad():
            trace.start()
            try:
                for _, together in itertools.groupby(calls, key=lambda call: call.micro_batch):
                    for call, outputs in reversed([(call, _forward(call)) for call in together]):
                        _backward(call, outputs)
            finally:
                trace.stop()

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        call = None
        if not self._running and torch.is_grad_enabled() and not _hooks.in_backward():
            self._entered.add(id(module))
            inputs = [tensor for _, tensor in tensors_in((args, kwargs))]
            self._devices.update(tensor.device for tensor in inputs if not tensor.is_meta)
            states = {device: _random_state(device) for device in self._devices}
            autocasts = {it.type: dtype for it in self._devices if (dtype := _hooks.autocast_of(it.type))}
            size = sum(size_of(tensor) for tensor in inputs if is_plain(tensor))
            call = _Call(module, _detached(args), _detached(kwargs), size, self._micro_batch, states, autocasts)
            self._calls.append(call)
            self._input_bytes += size
            while self._input_bytes > _MOST_BYTES and len(self._calls) > 1:
                self._input_bytes -= self._calls.popleft().size
        self._running.append((module, call))

    def _leave(self, module: nn.Module, *rest: Any) -> None:
        if self._running and self._running[-1][0] is module and (call := self._running.pop()[1]):
            for name, output in tensors_in(rest[-1]):
                if output.grad_fn is not None:
                    self._is_opaque = False
                    output.grad_fn.register_prehook(functools.partial(self._keep, call, name, output.output_nr))

    def _keep(self, call: _Call, name: str, output: int, gradients: tuple[Tensor | None, ...]) -> None:
        gradient, self._was_reached = gradients[output], True
        if gradient is None or not is_plain(gradient):
            return
        if gradient.numel() == 1 or self._gradient_bytes + size_of(gradient) <= _MOST_BYTES:
            self._gradient_bytes += size_of(gradient)
            call.gradients[name] = gradient.detach()
        # A model that returns its own loss gets the other outputs' gradients from that.
        elif all(kept.numel() != 1 for kept in call.gradients.values()):
            wide = torch.promote_types(gradient.dtype, torch.float32)
            call.norms[name] = torch.linalg.vector_norm(gradient.detach(), dtype=wide)

    @contextlib.contextmanager
    def _state_restored(self) -> Iterator[None]:
        model = self._subject.model
        gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
        buffers = [(it, it.clone()) for it in model.buffers() if is_plain(it) and size_of(it) <= _MOST_BYTES]
        states = {device: _random_state(device) for device in self._devices}
        for parameter, _ in gradients:
            parameter.grad = None
        try:
            yield
        finally:
            for parameter, gradient in gradients:
                parameter.grad = gradient
            for buffer, before in buffers:
                # An expanded buffer cannot be written to, so it has not changed.
                with contextlib.suppress(RuntimeError):
                    buffer.detach().copy_(before)
            _set_random_states(states)


def _forward(call: _Call) -> dict[str, Tensor]:
    _set_random_states(call.random_states)
    with contextlib.ExitStack() as contexts:
        for device_type in {device.type for device in call.random_states}:
            dtype = call.autocasts.get(device_type)
            if dtype is not None or _hooks.autocast_of(device_type):
                contexts.enter_context(torch.autocast(device_type, dtype, enabled=dtype is not None))
        return dict(tensors_in(call.module(*_detached(call.args, copy=True), **_detached(call.kwargs, copy=True))))


def _backward(call: _Call, outputs: dict[str, Tensor]) -> None:
    gradients = dict(call.gradients)
    for name in call.norms.keys() & outputs.keys():
        gradients[name] = torch.randn_like(outputs[name]) * (call.norms[name] / outputs[name].numel() ** 0.5)
    names = [name for name in gradients if name in outputs and outputs[name].requires_grad]
    for name in names:
        # What was kept is the whole gradient, including what one output passes to another.
        outputs[name].register_hook(functools.partial(lambda whole, _: whole, gradients[name]))
    if names:
        torch.autograd.backward([outputs[name] for name in names], [gradients[name] for name in names])


def _detached(value: Any, copy: bool = False) -> Any:
    """The value with containers of its own, and with tensors that hold no graph."""
    if isinstance(value, Tensor):
        value = value.detach().requires_grad_() if value.requires_grad else value
        # A module may work in place, which a leaf that requires grad forbids.
        return value.clone() if copy else value
    if type(value) in (tuple, list):
        return type(value)(_detached(item, copy) for item in value)
    if type(value) is dict:
        return {key: _detached(item, copy) for key, item in value.items()}
    return value.copy() if isinstance(value, UserDict) else value


def _random_state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else getattr(torch, device.type).get_rng_state(device)


def _set_random_states(states: dict[torch.device, Tensor]) -> None:
    for device, state in states.items():
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            getattr(torch, device.type).set_rng_state(state, device)
