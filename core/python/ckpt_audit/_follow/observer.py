"""The turns of a training step, as those who follow one are told of them."""

from __future__ import annotations

import sys
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from .. import _hooks
from .._subject import Subject
from .._tensors import is_plain
from . import tape
from .recorder import RECORDER
from .tape import Pass

_MOST_MICRO_BATCHES = 4096


@dataclass
class Seen:
    """What happened in one step. Tensors stay on their device until they are needed."""

    passes: deque[Pass] = field(default_factory=deque)
    """The latest, if there are too many to keep."""
    losses: deque[Tensor] = field(default_factory=lambda: deque(maxlen=_MOST_MICRO_BATCHES))
    backward_passes: int = 0
    autocasts: set[torch.dtype] = field(default_factory=set)
    scaler: Any = None
    loss_scale: Tensor | None = None
    gradient_scale: Tensor | float = 1.0
    """What the gradients are still multiplied by when a fused optimizer gets them."""
    max_grad_norm: float | None = None
    grad_norm: Tensor | None = None
    cleared: list[tuple[weakref.ref[Tensor], int]] = field(default_factory=list)
    """The gradients that `grad_norm` covers, each with its version after clipping."""
    stepped: list[Optimizer] = field(default_factory=list)
    _size: int = 0

    def add(self, found: Pass, losses: list[Tensor]) -> None:
        self.losses.extend(losses)
        self.backward_passes += 1
        self.passes.append(found)
        self._size += found.size
        while len(self.passes) > 1 and (self._size > tape.MOST_BYTES or len(self.passes) > _MOST_MICRO_BATCHES):
            self._size -= self.passes.popleft().size

    def norm_covers(self, gradients: list[Tensor]) -> bool:
        versions = {id(gradient()): version for gradient, version in self.cleared}
        return self.grad_norm is not None and all(versions.get(id(it)) == it._version for it in gradients)


class Observer:
    """Subclasses are told of each turn in a step. The recorder is suspended while they are."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.seen = Seen()
        self.calls: dict[int, int] = {}
        """How often each optimizer's step has got as far as its gradients, by its id."""
        self._handles: list[RemovableHandle] = []
        self._updating: Optimizer | None = None
        self._groups: list[tuple[list[Tensor], list[Tensor]]] = []
        self._is_own: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()

    def before_backward(self, roots: list[Tensor]) -> None:
        """Backward starts from these tensors. Reentrant checkpointing starts it again from within."""

    def before_update(self, optimizer: Optimizer, may_skip: bool) -> bool:
        """The gradients are final. Says whether to make the update, which with `may_skip` a scaler may yet drop."""
        return True

    def after_update(self, optimizer: Optimizer) -> None:
        """The optimizer's step has returned."""

    def after_skip(self, optimizer: Optimizer) -> None:
        """The scaler found gradients that are not finite, and did not call the optimizer."""

    def on_compiled(self) -> None:
        """Compiled code is about to run."""

    def on_error(self, error: BaseException | None) -> None:
        """This exception is ending the run. With none, the process is ending for a reason that is not known."""

    def start_observing(self) -> None:
        from .wrappers import install

        # DeepSpeed calls its optimizer once for each group, so its own step is followed.
        for optimizer in self.subject.optimizers if self.subject.engine is None else []:
            self._handles.append(optimizer.register_step_pre_hook(_uncompiled(self._enter_step)))
            self._handles.append(optimizer.register_step_post_hook(_uncompiled(self._leave_step)))
        if self.subject.engine is not None:
            vars(self.subject.engine).setdefault("_ckpt_audit_observers", []).append(self)
        OBSERVERS.add(self)
        install()
        RECORDER.tape.devices.update(it.device for it in self.subject.model.parameters() if not it.is_meta)

    def stop_observing(self) -> None:
        """Within the optimizer's step this must be followed by an exception, since it changes the table of hooks."""
        from .wrappers import uninstall_if_unused

        OBSERVERS.discard(self)
        _hooks.remove(self._handles)
        if self in (kept := getattr(self.subject.engine, "__dict__", {}).get("_ckpt_audit_observers", [])):
            kept.remove(self)
        uninstall_if_unused()

    def note_pass(self, found: Pass, losses: list[Tensor], scaler: Any, scale: Tensor | None) -> None:
        # The loop may train another model too.
        if found.has_gap or any(self._is_reached_by(entry) for entry in found.entries if entry.has_gradient):
            if self.seen.stepped:
                self.seen = Seen()
            self.seen.add(found, losses)
            self.seen.autocasts |= UNDER_WAY.autocasts
            if scale is not None:
                self.seen.scaler, self.seen.loss_scale = scaler, scale

    def note_clip(self, gradients: list[Tensor], max_norm: float, norm: Tensor | None) -> None:
        if not set(map(id, gradients)).isdisjoint(map(id, self.subject.gradients())):
            seen = self.seen
            seen.max_grad_norm = min(float(max_norm), seen.max_grad_norm or float("inf"))
            # A second call sees what the first has clipped.
            if seen.grad_norm is None and norm is not None and is_plain(norm):
                seen.grad_norm = norm.detach()
                seen.cleared = [(weakref.ref(it), it._version) for it in gradients]

    def begin_update(self, optimizer: Optimizer, may_skip: bool) -> bool:
        if optimizer in self.seen.stepped:
            self.seen = Seen()
        self.calls[id(optimizer)] = self.calls.get(id(optimizer), 0) + 1
        with RECORDER.suspended():
            return _hooks.is_capturing_graph() or self.before_update(optimizer, may_skip)

    def end_update(self, optimizer: Optimizer, was_called: bool = True) -> None:
        with RECORDER.suspended():
            if not _hooks.is_capturing_graph():
                self.after_update(optimizer) if was_called else self.after_skip(optimizer)
        passes = self.seen.passes
        self.seen.stepped.append(optimizer)
        if len(self.seen.stepped) == 1:
            RECORDER.starts_early = any(it.has_gap or it.entries and not it.entries[0].is_call for it in passes)
            RECORDER.tape.next_step()
            with RECORDER.suspended():
                RECORDER.end_pass()
            UNDER_WAY.clear()
        if len(self.seen.stepped) == len(self.subject.optimizers):
            self.seen = Seen()

    def _is_reached_by(self, entry: tape.Entry) -> bool:
        module = entry.module() if entry.module else None
        if module is None:
            return entry.is_call or any(it.requires_grad for it in entry.constants())
        if module not in self._is_own:
            own = set(map(id, self.subject.model.modules()))
            self._is_own[module] = not own.isdisjoint(map(id, module.modules()))
        return self._is_own[module]

    def _enter_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A subclass's step calls its parent's, and a wrapper's calls its base's.
        if self not in OBSERVERS or self._updating is not None and _is_in_step(times=2):
            return None
        self._abandon()
        scale = getattr(optimizer, "grad_scale", None)
        self.seen.gradient_scale = scale if isinstance(scale, Tensor) else 1.0
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._begin(optimizer)
            return None

        def observed() -> Any:
            if self._updating is None:
                loss = closure()
                if self in OBSERVERS:
                    self._begin(optimizer)
                return loss
            return closure()

        return ((args[0], observed, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": observed})

    def _begin(self, optimizer: Optimizer) -> None:
        # A fused optimizer is called even for a step that the scaler skips, and is told so.
        if not self.begin_update(optimizer, may_skip=getattr(optimizer, "found_inf", None) is not None):
            for group in optimizer.param_groups:
                self._groups.append((group["params"], list(group["params"])))
                for parameter in group["params"]:
                    parameter.grad = None
                # Not every optimizer passes over a weight that has no gradient.
                group["params"].clear()
        self._updating = optimizer
        RECORDER.suspend()

    def _leave_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._updating is optimizer and not _is_in_step(times=2):
            self._abandon()
            self.end_update(optimizer)

    def _abandon(self) -> None:
        """Ends an update, even one that raised."""
        while self._groups:
            members, before = self._groups.pop()
            members[:] = before
        if self._updating is not None:
            self._updating = None
            RECORDER.resume()


def _uncompiled(hook: Callable[..., Any]) -> Callable[..., Any]:
    return torch._disable_dynamo(lambda *args: hook(*args))


def _is_in_step(times: int) -> bool:
    frame: Any = sys._getframe(1)
    while frame is not None and times:
        times -= "pre_hook" in frame.f_code.co_varnames and frame.f_code.co_name == "wrapper"
        frame = frame.f_back
    return not times


class UnderWay:
    """What the whole process has done since the last update."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.autocasts: set[torch.dtype] = set()
        self.trainer: Callable[[], Any] = lambda: None
        """That of transformers or of Lightning, held weakly."""


OBSERVERS: weakref.WeakSet[Observer] = weakref.WeakSet()
UNDER_WAY = UnderWay()
