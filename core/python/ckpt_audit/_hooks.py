"""Module hooks that stay with the model that they were put on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle


class Hook:
    """In a copy or a pickle of the model, such as a running average, it does nothing."""

    def __init__(self, call: Callable[..., None] | None = None) -> None:
        self._call = call

    def __call__(self, *arguments: Any) -> None:
        if self._call is not None and not torch.compiler.is_compiling():
            self._call(*arguments)

    def __reduce__(self) -> tuple[type[Hook], tuple[()]]:
        return Hook, ()


def around(module: nn.Module, enter: Hook, leave: Hook) -> list[RemovableHandle]:
    """Calls `enter` before the module's other hooks, and `leave` after them, even when the module raises."""
    return [
        module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True),
        module.register_forward_hook(leave, with_kwargs=True, always_call=True),
    ]


def remove(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()


def in_backward() -> bool:
    """Whether autograd is running this thread, as when gradient checkpointing runs a module again."""
    return bool(torch._C._current_graph_task_id() != -1)


def is_capturing_graph() -> bool:
    """Whether CUDA is recording this thread's work, which then must not be read or added to."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def is_scripted(module: nn.Module) -> bool:
    """Whether it is TorchScript, which takes no hooks."""
    return isinstance(module, torch.jit.ScriptModule)


def autocast_of(device_type: str) -> torch.dtype | None:
    is_on = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_on else None
