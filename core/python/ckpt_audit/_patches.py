"""Wraps functions of other libraries that have no hooks, and takes the wrappers off again."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import ClassMethodDescriptorType, CodeType
from typing import Any

from torch.compiler import is_compiling

Around = Callable[..., Any]
"""Takes the original function, and then its arguments."""


class Patches:
    def __init__(self) -> None:
        self._made: dict[tuple[object, str], tuple[Any, Any]] = {}

    def wrap(self, owner: object, name: str, around: Around) -> None:
        """Does nothing if it is done already, or if this version of the library has no such function."""
        if (owner, name) in self._made or (original := inspect.getattr_static(owner, name, None)) is None:
            return
        is_of_class = isinstance(original, (classmethod, ClassMethodDescriptorType))
        function = original.__func__ if isinstance(original, classmethod) else original

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            # What torch.compile traces has to stay as it was.
            return function(*args, **kwargs) if is_compiling() else around(function, *args, **kwargs)

        self._made[owner, name] = original, classmethod(wrapper) if is_of_class else wrapper
        setattr(owner, name, self._made[owner, name][1])

    def wrap_if_loaded(self, place: str, around: Around) -> None:
        """`place` is `module:function` or `module:Class.method`."""
        module, _, path = place.partition(":")
        *parents, name = path.split(".")
        owner: object = sys.modules.get(module)
        for parent in parents:
            owner = vars(owner).get(parent) if owner is not None else None
        if owner is not None:
            self.wrap(owner, name, around)

    def undo(self) -> None:
        for (owner, name), (original, wrapper) in list(self._made.items()):
            # What someone else has wrapped in turn stays, and passes calls through.
            if inspect.getattr_static(owner, name) is wrapper:
                setattr(owner, name, original)
                del self._made[owner, name]

    def __enter__(self) -> Patches:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def keep_from_compiler() -> None:
    """After a graph break, torch.compile would compile this package's functions as if they were the user's."""
    skip = getattr(sys.modules.get("torch._dynamo.eval_frame"), "skip_code", None)
    modules = [it for name, it in list(sys.modules.items()) if skip and name.startswith(f"{__package__}.")]
    for module in modules:
        own = [it for it in vars(module).values() if getattr(it, "__module__", None) == module.__name__]
        members = [it for value in own for it in (vars(value).values() if isinstance(value, type) else [value])]
        functions = [inspect.unwrap(getattr(it, "fget", it)) for it in members if callable(getattr(it, "fget", it))]
        waiting = [it.__code__ for it in functions if inspect.isfunction(it)]
        while waiting and skip:
            skip(code := waiting.pop())
            waiting += [it for it in code.co_consts if isinstance(it, CodeType)]
