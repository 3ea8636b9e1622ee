"""A sharded model gathered into an ordinary one for a while, so that one rank can work on it alone."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._again import memory
from .._again.borrow import borrowed, unwrapped
from .._again.update import twin_of
from .._subject import Subject
from .._tensors import dtype_name, local
from .shards import parameters_of
from .team import Team

_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")


class Whole:
    """Every member of the team makes the same calls."""

    def __init__(self, subject: Subject, team: Team) -> None:
        self._subject, self._team = subject, team
        self._parts = parameters_of(subject)
        self._made: list[nn.Parameter] = []
        self._device = next((local(it.held).device for it in self._parts), torch.device("cpu"))
        if subject.engine is not None:
            self._device = torch.device(subject.engine.device)
        elif accelerators := [it.device for it in subject.outer.buffers() if not it.is_cpu]:
            # The shards themselves may be offloaded.
            self._device = accelerators[0]

    def fits(self, for_passes: bool) -> bool:
        """For passes every rank needs room for it and its gradients. Otherwise the first keeps it on the host."""
        size = sum(it.count * it.dtype.itemsize * (1 + (for_passes and it.held.requires_grad)) for it in self._parts)
        device = self._device if for_passes else torch.device("cpu")
        sharers = len(self._team.members) if for_passes and device.type == "cpu" else 1
        return all(self._team.exchange(memory.has_room(device, size * sharers)).values())

    @contextlib.contextmanager
    def gathered(self, for_passes: bool) -> Iterator[Subject]:
        """Its optimizers have no state until `gather_state`."""
        subject, keeps = self._subject, for_passes or self._team.rank == self._team.members[0]
        self._made = []
        for part in self._parts:
            values = part.gather().to(self._device if for_passes else "cpu" if keeps else "meta", part.dtype)
            # A quantized weight that was not split stays as it is.
            is_own = local(part.held) is part.held and hasattr(part.held, "quant_state")
            self._made.append(part.held if is_own else nn.Parameter(values, part.held.requires_grad))
        modules, groups = list(subject.outer.modules()), subject.groups()
        try:
            with borrowed(modules), unwrapped(modules):
                for module in modules:
                    _free(module)
                for part, parameter in zip(self._parts, self._made, strict=True):
                    for module, name in part.places:
                        vars(module).pop(name, None)
                        module._parameters[name] = parameter
                yield self._plain(groups)
        finally:
            self._made = []

    def gather_state(self, plain: Subject, keeps: bool) -> bool:
        """Gives it to the ranks that keep it, on the host. Says whether there was room."""
        own = {at: {key: _kind(value) for key, value in it.state.items()} for at, it in enumerate(self._parts)}
        # A rank that has no part of a weight has no state for it.
        kinds: dict[str, dict[str, Any]] = {}
        for known in self._team.exchange({str(at): keys for at, keys in own.items() if keys}).values():
            kinds |= known
        size = sum(4 * self._parts[int(at)].count * list(keys.values()).count(None) for at, keys in kinds.items())
        if not all(self._team.exchange(not keeps or memory.has_room(torch.device("cpu"), size)).values()):
            return False
        owners = {it: optimizer for optimizer in plain.optimizers for it in plain.weights_of(optimizer)}
        for at, keys in sorted(kinds.items()):
            part, parameter = self._parts[int(at)], self._made[int(at)]
            for key, kind in sorted(keys.items()):
                value = part.gather_state(key) if kind is None else torch.tensor(kind[0]) if kind[1] else kind[0]
                if keeps and parameter in owners:
                    value = value.cpu() if isinstance(value, Tensor) else value
                    owners[parameter].state[parameter][key] = value
        return True

    def _plain(self, groups: list[dict[str, Any]]) -> Subject:
        subject = self._subject
        made: dict[Tensor, list[Tensor]] = {}
        for part, parameter in zip(self._parts, self._made, strict=True):
            made.setdefault(part.held, []).append(parameter)
        plain = copy.copy(subject)
        plain.engine, plain.is_sharded, plain.optimizers = None, False, []
        for optimizer in subject.optimizers:
            own = optimizer.param_groups if subject.engine is None else groups
            whole = [{**it, "params": [new for old in it["params"] for new in made.get(old, [old])]} for it in own]
            plain.optimizers.append(twin_of(optimizer, whole, {}))
        trained = [it for it in self._parts if it.held.requires_grad and it.dtype.itemsize < 4]
        if masters := {it.held.dtype for it in trained} - {it.dtype for it in trained}:
            plain.known = subject.known | {"master_weights": True, "master_dtype": dtype_name(masters.pop())}
        return plain


def _kind(value: object) -> tuple[Any, bool] | None:
    """A number with whether it is held in a tensor, or `None` for what has a value for each weight."""
    if isinstance(value, Tensor):
        return (local(value).item(), True) if value.ndim == 0 else None
    return value if isinstance(value, (int, float)) else None, False


def _free(module: nn.Module) -> None:
    """Takes away what would gather and split its weights around each call."""
    module._parameters = {name: it for name, it in module._parameters.items() if name != "_flat_param"}
    for table in _HOOK_TABLES:
        hooks = vars(module)[table]
        vars(module)[table] = type(hooks)((key, it) for key, it in hooks.items() if not _is_of_framework(it))


def _is_of_framework(hook: Any) -> bool:
    origin = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return origin.startswith(("torch.distributed", "deepspeed"))
