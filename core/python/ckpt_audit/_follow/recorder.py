"""Puts on the tape what a loop does outside its modules.

Inside a module or a compiled function nothing of this is in place, so it costs nothing there and breaks no graph.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooked
from torch.overrides import TorchFunctionMode

from .. import _hooks, _lines
from .._batch import name_arguments
from .._credentials import describe
from .._tensors import all_finite, is_plain, size_of, tensors_in
from .tape import Entry, Pass, Tape

_RANDOM = re.compile("rand|dropout|bernoulli|normal_?$|uniform|multinomial|gumbel|poisson|exponential|attention|rrelu")
_IN_PLACE = re.compile(r"[^_]_$|^__(setitem|set|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor|matmul))__$")
_NOT_COMPUTED = {"register_hook", "retain_grad", "record_stream", "share_memory_", "pin_memory", "backward"}
_MOST_ID_BYTES = 16 << 20
# Keys in the tables of hooks, whose own are numbers from 0.
_MARK, _ENTER, _LEAVE = -1, -2, -3


class Recorder:
    def __init__(self) -> None:
        self.tape = Tape()
        self.failure: tuple[Entry, str] | None = None
        """The last entry if it raised, with what."""
        self.starts_early = True
        """Whether to look for operations on weights before a step's first module too."""
        self.on_call: Callable[[], None] = lambda: None
        self.on_compiled: Callable[[], None] = lambda: None
        self._is_on = self._has_begun = False
        self._depth = self._thread = self._first_node = 0
        self._mode = _Mode(self)
        self._open: tuple[object, Entry | None] | None = None
        os.register_at_fork(after_in_child=self.stop)

    def start(self, starts_early: bool = True) -> None:
        if not self._is_on:
            self.tape, self.failure, self._open = Tape(), None, None
            self._is_on, self._has_begun, self._depth = True, False, 0
        self.starts_early = starts_early
        self._thread = threading.get_ident()
        self._settle()

    def stop(self) -> None:
        self._is_on = False
        self.tape, self.failure = Tape(), None
        self._settle()

    @property
    def is_outside(self) -> bool:
        """Whether this is the loop's own code, run for real."""
        return (
            self._is_on
            and not self._depth
            and self._thread == threading.get_ident()
            and torch._C._functorch.peek_interpreter_stack() is None
            and torch._C._get_tracing_state() is None
            and not torch.compiler.is_compiling()
        )

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        self.suspend()
        try:
            yield
        finally:
            self.resume()

    @contextlib.contextmanager
    def afresh(self) -> Iterator[None]:
        """Records on a tape of its own, however deep in another step this is."""
        before = self.tape, self._depth, self._has_begun, self._open
        self.tape, self._depth, self._has_begun, self._open = Tape(), 0, True, None
        self.tape.devices = before[0].devices
        self._settle()
        try:
            yield
        finally:
            self.tape, self._depth, self._has_begun, self._open = before
            self._settle()

    def suspend(self) -> None:
        """Another thread, such as one that fetches batches, is not recorded in any case."""
        if self._thread == threading.get_ident():
            self._depth += 1
            self._settle() if self._depth == 1 else None

    def resume(self) -> None:
        if self._thread == threading.get_ident():
            self._depth = max(0, self._depth - 1)
            self._settle() if not self._depth else None

    def last_pass(self) -> Pass | None:
        """What raised or, if nothing did, what has been run since the last backward pass."""
        return Pass.ending_in([self.failure[0]]) if self.failure else self.tape.loose_end()

    def end_pass(self) -> None:
        """A backward pass begins. The thread that runs those is the one to follow."""
        self._has_begun, self.failure = False, None
        if self._thread != threading.get_ident():
            self._thread, self._depth, self._open = threading.get_ident(), 1, None
        # KeyboardInterrupt passes by the hook that ends a module's call.
        if self._open is not None and isinstance(module := self._open[0], nn.Module) and not _is_running(module):
            self._unhook(module)

    def call(self, entry: Entry, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs the function as one entry."""
        self.suspend()
        try:
            begun = self._begin(entry, args, kwargs)
            try:
                returned = function(*args, **kwargs)
            except Exception as error:
                self._fail(begun, error)
                raise
            self._end(begun, returned, args)
            return returned
        finally:
            self.resume()

    def pass_compiled(self, frame: FrameType) -> None:
        """Told as the wrapper of a compiled function turns the compiler on, and again as it turns it off."""
        if self._open is not None and self._open[0] is frame:
            entry, self._open, known = self._open[1], None, frame.f_locals
            if "result" in known:
                self._end(entry, known["result"], ())
            elif sys.exc_info()[1] is not None:
                self._fail(entry, sys.exc_info()[1])
            elif entry is not None:
                # Older versions of the wrapper return it at once.
                self.tape.end_unseen(entry, range(self._first_node, torch._C._autograd._get_sequence_nr()))
            self.resume()
        elif "cleanups" in frame.f_code.co_varnames:
            self.on_compiled()
            if self.is_outside and "cleanups" in (known := frame.f_locals):
                self.suspend()
                self._first_node = torch._C._autograd._get_sequence_nr()
                self._open = frame, self._begin(Entry(known["fn"]), known["args"], known["kwargs"])

    def _settle(self) -> None:
        """Puts the hooks and the mode in place, or takes them away."""
        is_wanted = self._is_on and not self._depth
        table = hooked._global_forward_pre_hooks
        if is_wanted:
            table[_MARK], table[_ENTER] = self._mark, self._enter
        else:
            table.pop(_MARK, None)
            table.pop(_ENTER, None)
        is_own_thread = self._thread == threading.get_ident()
        _place(self._mode, is_wanted and is_own_thread and (self._has_begun or self.starts_early))

    def _mark(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        # A global hook is given keyword arguments only if the module lists it.
        if not torch.compiler.is_compiling() and self.is_outside:
            module._forward_pre_hooks_with_kwargs[_ENTER] = True

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> None:
        if kwargs is not None:
            del module._forward_pre_hooks_with_kwargs[_ENTER]
            self.suspend()
            self._open = module, self._begin(entry_for(module), args, kwargs)
            module._forward_hooks[_LEAVE] = self._leave
            module._forward_hooks_always_called[_LEAVE] = True

    def _leave(self, module: nn.Module, args: tuple[Any, ...], returned: object) -> None:
        if torch.compiler.is_compiling() or self._open is None or self._thread != threading.get_ident():
            return
        if _is_running(module, times=2):
            return
        entry, error = self._open[1], sys.exc_info()[1]
        # Only the handler in `_call_impl` calls this from there.
        if error is not None and sys._getframe(1).f_code.co_name == "_call_impl":
            self._fail(entry, error)
        else:
            self._end(entry, returned, args)
            del module._forward_hooks[_LEAVE]
        self._unhook(module)

    def _unhook(self, module: nn.Module) -> None:
        if _LEAVE in module._forward_hooks:
            # The table is being iterated over, so it is replaced.
            hooks = module._forward_hooks
            module._forward_hooks = type(hooks)((key, it) for key, it in hooks.items() if key != _LEAVE)
        module._forward_hooks_always_called.pop(_LEAVE, None)
        self._open = None
        self.resume()

    def _begin(self, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entry | None:
        self._has_begun, self.failure = True, None
        self.on_call()
        if _hooks.is_capturing_graph():
            return None
        entry.place = _lines.here(is_brief=True)
        # An argument that cannot be kept must not end a healthy run. Its results will show as a gap.
        with contextlib.suppress(Exception):
            self.tape.begin(entry, args, kwargs, is_random=True)
            if self.tape.has_accelerator:
                entry.on_host = _ids_on_host(entry, args, kwargs)
            return entry
        return None

    def _end(self, entry: Entry | None, returned: object, args: tuple[Any, ...]) -> None:
        if entry is not None:
            with contextlib.suppress(Exception):
                self.tape.end(entry, returned, args)

    def _fail(self, entry: Entry | None, error: BaseException | None) -> None:
        if entry is not None and error is not None:
            self.tape.pin(entry)
            self.failure = entry, describe(error)

    def operate(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs one tensor operation, for which PyTorch has taken the mode away."""
        tape, (name, changes_first, is_random, is_shared) = self.tape, _traits(function)
        self._depth += 1
        try:
            if name == "__get__" or not self._has_begun and not is_random and not changes_first:
                returned = function(*args, **kwargs)
                if isinstance(returned, Tensor) and (returned.grad_fn or self._has_begun and tape.slot_of(args[0])):
                    with contextlib.suppress(Exception):
                        tape.end(self._operation(function, args, kwargs, False, False), returned, args)
                return returned
            changes_first = bool(args and isinstance(args[0], Tensor) and (changes_first or kwargs.get("inplace")))
            entry = None
            with contextlib.suppress(Exception):
                if is_shared or "out" in kwargs:
                    for _, tensor in tensors_in(args[:1] if is_shared else kwargs["out"]):
                        tape.forget(tensor)
                elif self._is_kept(name, args, kwargs, changes_first):
                    entry = self._operation(function, args, kwargs, changes_first, is_random)
            try:
                if name == "multinomial":
                    require_probabilities(*args, **kwargs)
                returned = function(*args, **kwargs)
            except Exception as error:
                self._fail(entry, error)
                raise
            if changes_first or not isinstance(returned, (int, float, bool, str, torch.Size)):
                self._end(entry, returned, args)
            return returned
        finally:
            self._depth = max(0, self._depth - 1)

    def _is_kept(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], changes_first: bool) -> bool:
        if name in _NOT_COMPUTED:
            return False
        if not changes_first and self._has_begun:
            return True
        # A tensor from elsewhere that is changed with nothing from the tape stays one from elsewhere.
        is_weight = bool(args) and isinstance(args[0], nn.Parameter)
        return not (changes_first and is_weight) and any(
            self.tape.slot_of(it) or it.grad_fn for _, it in tensors_in((args, kwargs))
        )

    def _operation(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], changes: bool, random: bool
    ) -> Entry:
        entry = Entry(function, is_call=False, changes_first=bool(changes), place=_lines.here(is_brief=True))
        return self.tape.begin(entry, args, kwargs, random)


class _Mode(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_compiling() or not self._recorder.is_outside:
            return function(*args, **(kwargs or {}))
        return self._recorder.operate(function, args, kwargs or {})


def _place(mode: _Mode, is_wanted: bool) -> None:
    """Keeps it under the user's own modes, which pop the top one as they end. The default device's is lowest."""
    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    modes = [it for it in reversed(modes) if it is not mode]
    if is_wanted:
        default = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
        modes.insert(bool(modes) and modes[0] is default, mode)
    for it in modes:
        torch._C._push_on_torch_function_stack(it)


@functools.lru_cache(4096)
def _traits(function: Callable[..., Any]) -> tuple[str, bool, bool, bool]:
    """Its name, and whether it works in place, draws random numbers, and talks to other ranks."""
    name, module = getattr(function, "__name__", ""), getattr(function, "__module__", None) or ""
    return name, bool(_IN_PLACE.search(name)), bool(_RANDOM.search(name)), module.startswith("torch.distributed")


def entry_for(module: nn.Module, method: Callable[..., Any] | None = None) -> Entry:
    # What torch.compile returns is often made for one call.
    module = module._modules["_orig_mod"] if "_orig_mod" in module._modules else module
    # The user may delete an encoder to free its memory. A loss that is made for one call has to be held.
    has_weights = bool(module._modules or module._parameters)
    entry = Entry(method, weakref.ref(module) if has_weights else lambda: module, is_training=module.training)
    entry.has_adapters_off = vars(module).get("_adapters_disabled") is True
    return entry


def _is_running(module: nn.Module, times: int = 1) -> bool:
    """Whether this many calls of it are under way. It may call itself."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and times:
        times -= frame.f_code.co_name == "_call_impl" and frame.f_locals.get("self") is module
        frame = frame.f_back
    return not times


def _ids_on_host(entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Tensor]:
    return {
        name: tensor.to("cpu", non_blocking=True)
        for name, tensor in tensors_in(name_arguments(entry.function, entry.module and entry.module(), args, kwargs))
        if not tensor.is_floating_point() and is_plain(tensor) and size_of(tensor) <= _MOST_ID_BYTES
    }


def require_probabilities(input: Tensor, *_: Any, **__: Any) -> None:
    """Raises what `multinomial` does on a CPU. On a GPU it asserts, and then nothing can be run or read there."""
    if input.device.type != "cpu" and not all_finite([input]):
        raise RuntimeError("probability tensor contains either `inf`, `nan` or element < 0")


RECORDER = Recorder()
