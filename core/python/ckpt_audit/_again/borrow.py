"""Changes to live objects that are undone afterwards."""

from __future__ import annotations

import contextlib
import copy
import random
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from .. import _hooks
from .._follow.tape import random_state, set_random_states
from .._subject import inner_of

_TABLES = ("_parameters", "_buffers", "_forward_pre_hooks", "_forward_hooks")
_DEEPEST = 4


@contextlib.contextmanager
def borrowed(owners: Iterable[Any]) -> Iterator[None]:
    """Puts back every attribute, a module's tables of weights and hooks, and a trainer's running metrics."""
    before = [(vars(it), dict(vars(it)), it) for it in owners if not _hooks.is_scripted(it)]
    for attributes, _, owner in before:
        if isinstance(owner, nn.Module):
            attributes.update((key, dict(attributes[key].items())) for key in _TABLES[:2])
            attributes.update((key, attributes[key].copy()) for key in _TABLES[2:])
        else:
            attributes.update((key, _own(value)) for key, value in list(attributes.items()) if isinstance(value, dict))
    try:
        yield
    finally:
        for attributes, kept, _ in reversed(before):
            attributes.clear()
            attributes.update(kept)


def _own(value: Any, depth: int = 0) -> Any:
    if depth == _DEEPEST or not isinstance(value, (dict, list)):
        return value
    copied = copy.copy(value)
    for key in copied if isinstance(copied, dict) else ():
        copied[key] = _own(copied[key], depth + 1)
    return copied


@contextlib.contextmanager
def unwrapped(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Makes borrowed wrappers pass their calls straight on, and compiled code run eagerly."""
    for module in modules:
        if (inner := inner_of(module)) is not None and type(module).__name__ != "_FabricModule":
            vars(module)["forward"] = inner.__call__
        if not _hooks.is_scripted(module):
            vars(module).pop("_compiled_call_impl", None)
    stance = getattr(torch.compiler, "set_stance", None)
    with stance("force_eager") if stance else torch._dynamo.config.patch(disable=True), warnings.catch_warnings():
        # The step has given its own already, and a filter may turn one into an exception.
        warnings.simplefilter("ignore")
        yield


@contextlib.contextmanager
def randomness_restored(devices: Iterable[torch.device]) -> Iterator[None]:
    states, of_python = {device: random_state(device) for device in devices}, random.getstate()
    try:
        yield
    finally:
        set_random_states(states)
        random.setstate(of_python)
