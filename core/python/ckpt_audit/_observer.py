"""Follows a training loop that does not know of it.

PyTorch has hooks for the optimizer's step, and none for `backward`, clipping or a GradScaler. While any observer is
open, those functions are wrapped: each wrapper calls the original with the same arguments, and only takes notes.
"""

from __future__ import annotations

import functools
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from . import _hooks
from ._subject import Subject, unwrap_optimizer
from ._tensors import is_plain, tensors_in

MOST_MICRO_BATCHES = 4096


@dataclass
class Seen:
    """What happened in one step outside the model. Tensors stay on their device until they are needed."""

    losses: deque[Tensor] = field(default_factory=lambda: deque(maxlen=MOST_MICRO_BATCHES))
    backward_passes: int = 0
    scaler: Any = None
    loss_scale: Tensor | None = None
    gradient_scale: float = 1.0
    """What the gradients are still multiplied by when a fused optimizer gets them."""
    max_grad_norm: float | None = None
    grad_norm: Tensor | None = None
    clipped: list[tuple[weakref.ref[Tensor], int]] = field(default_factory=list)
    """The gradients that `grad_norm` covers, each with its version after clipping."""

    def norm_covers(self, gradients: list[Tensor]) -> bool:
        versions = {id(gradient()): version for gradient, version in self.clipped}
        return self.grad_norm is not None and all(versions.get(id(it)) == it._version for it in gradients)


class Observer:
    """Subclasses are told of each turn in a step."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._seen = Seen()
        self._handles: list[RemovableHandle] = []
        self._unscaled_loss: Tensor | None = None
        self._is_updating = False
        self._updates = 0

    def _before_backward(self, roots: list[Tensor]) -> None:
        """Backward starts from these tensors. Reentrant checkpointing starts it again from within."""

    def _after_backward(self, losses: int) -> None:
        """The outermost backward has returned. It added this many losses to what was seen."""

    def _before_update(self) -> None:
        """The gradients are final, and the optimizer is about to use them."""

    def _after_update(self) -> None:
        """The optimizer has changed the weights."""

    def _after_skip(self) -> None:
        """The scaler found gradients that are not finite, and left the weights alone."""

    def _start_observing(self) -> None:
        if (optimizer := self._subject.optimizer) is not None:
            self._handles.append(optimizer.register_step_pre_hook(self._enter_step))
            self._handles.append(optimizer.register_step_post_hook(self._leave_step))
        OBSERVERS.add(self)
        _wrap_all()

    def _stop_observing(self) -> None:
        """Within the optimizer's step this must be followed by an exception, since it changes the table of hooks."""
        OBSERVERS.discard(self)
        if not OBSERVERS:
            _unwrap_all()
        _hooks.remove(self._handles)

    def _enter_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A fused optimizer is called even for a skipped step, and is told so.
        if self._is_updating or self not in OBSERVERS or bool(getattr(optimizer, "found_inf", False)):
            return None
        scale = getattr(optimizer, "grad_scale", None)
        self._seen.gradient_scale = float(scale) if isinstance(scale, Tensor) else 1.0
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._begin_update()
            return None

        def observed() -> Any:
            loss = closure()
            if not self._is_updating and self in OBSERVERS:
                self._begin_update()
            return loss

        return ((args[0], observed, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": observed})

    def _begin_update(self) -> None:
        self._updates += 1
        self._before_update()
        self._is_updating = True

    def _leave_step(self, *_: Any) -> None:
        if self._is_updating:
            self._is_updating = False
            self._after_update()

    def _note_losses(self, roots: list[Tensor]) -> int:
        unscaled, self._unscaled_loss = self._unscaled_loss, None
        losses = [root for root in roots if root.numel() == 1 and is_plain(root)] if unscaled is None else [unscaled]
        self._seen.losses.extend(loss.detach().clone() for loss in losses)
        self._seen.backward_passes += 1
        return len(losses)

    def _note_scale(self, scaler: Any, loss: object) -> None:
        self._unscaled_loss = loss.detach() if isinstance(loss, Tensor) and loss.numel() == 1 else None
        self._seen.scaler, self._seen.loss_scale = scaler, scaler._scale.clone()

    def _note_clip(self, parameters: list[Tensor], max_norm: float, norm: Tensor) -> None:
        gradients = [gradient for it in parameters if (gradient := it.grad) is not None]
        if not set(map(id, gradients)).isdisjoint(map(id, self._subject.gradients())):
            seen = self._seen
            seen.max_grad_norm = min(float(max_norm), seen.max_grad_norm or float("inf"))
            # A second call sees what the first has clipped.
            if seen.grad_norm is None:
                seen.grad_norm, seen.clipped = norm.detach(), [(weakref.ref(it), it._version) for it in gradients]


OBSERVERS: weakref.WeakSet[Observer] = weakref.WeakSet()
_wrapped: dict[tuple[object, str], tuple[Any, Any]] = {}


def _backward(original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
    roots, observers = [tensor for _, tensor in tensors_in(tensors)], list(OBSERVERS)
    added = [] if _hooks.in_backward() else [(observer, observer._note_losses(roots)) for observer in observers]
    for observer in observers:
        observer._before_backward(roots)
    result = original(tensors, *args, **kwargs)
    for observer, losses in added:
        observer._after_backward(losses)
    return result


def _clip(original: Callable[..., Any], parameters: Any, max_norm: float, total_norm: Tensor, *a: Any, **k: Any) -> Any:
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    result = original(parameters, max_norm, total_norm, *a, **k)
    for observer in list(OBSERVERS):
        observer._note_clip(parameters, max_norm, total_norm)
    return result


def _scale(original: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
    scaled = original(scaler, outputs)
    for observer in list(OBSERVERS) if scaler.is_enabled() and scaler._scale is not None else []:
        observer._note_scale(scaler, outputs)
    return scaled


def _scaler_step(original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    before = [(it, it._updates) for it in OBSERVERS if it._subject.optimizer is unwrap_optimizer(optimizer)]
    result = original(scaler, optimizer, *args, **kwargs)
    for observer, updates in before:
        if scaler.is_enabled() and observer._updates == updates and observer in OBSERVERS:
            observer._after_skip()
    return result


_WRAPPERS: list[tuple[object, str, Callable[..., Any]]] = [
    (torch.autograd, "backward", _backward),
    # `clip_grad_norm_` looks this up at each call, however it was imported itself.
    (torch.nn.utils.clip_grad, "_clip_grads_with_norm_", _clip),
    (torch.nn.utils, "clip_grads_with_norm_", _clip),
    (torch.amp.GradScaler, "scale", _scale),
    (torch.amp.GradScaler, "step", _scaler_step),
]


def _wrap_all() -> None:
    for owner, name, note in _WRAPPERS:
        if (owner, name) not in _wrapped and (original := getattr(owner, name, None)) is not None:
            _wrapped[owner, name] = original, _wrap(original, note)
            setattr(owner, name, _wrapped[owner, name][1])


def _wrap(original: Callable[..., Any], note: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return note(original, *args, **kwargs)

    return wrapper


def _unwrap_all() -> None:
    for (owner, name), (original, wrapper) in list(_wrapped.items()):
        # What someone else has wrapped in turn stays, and passes calls through.
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original)
            del _wrapped[owner, name]
