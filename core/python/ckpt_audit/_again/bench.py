"""A live model under other settings. It computes with stand-ins for its weights, so its own are never touched."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import _hooks
from .._follow import tape
from .._follow.recorder import RECORDER
from .._follow.tape import Pass
from .._patches import Patches
from .._subject import Subject
from .._tensors import is_plain, mapped, size_of
from .borrow import borrowed, randomness_restored, unwrapped

Settings = Mapping[str, Any]


class Cast:
    """Every module that takes part in a step, by name."""

    def __init__(self, subject: Subject, passes: Iterable[Pass]) -> None:
        self.subject = subject
        self.names: dict[nn.Module, str] = {module: name for name, module in subject.modules()}
        self.modules: dict[nn.Module, None] = dict.fromkeys(subject.outer.modules())
        self.owners: dict[int, Any] = {}
        """Trainers, whose methods the step calls."""
        for entry in (entry for found in passes for entry in found.entries if entry.is_call):
            owner = getattr(entry.function, "__self__", None)
            given = [entry.module and entry.module(), owner, *(entry.arguments or [()])[0]]
            if owner is not None and not isinstance(owner, (nn.Module, type)) and hasattr(owner, "__dict__"):
                self.owners[id(owner)] = owner
                given += vars(owner).values()
            for module in given:
                if isinstance(module, nn.Module):
                    self.add(module)

    def add(self, root: nn.Module) -> None:
        """One from outside the model is named after its class."""
        for name, module in root.named_modules(prefix=type(root).__name__) if root not in self.modules else ():
            self.modules[module] = None
            self.names.setdefault(module, name)


class Bench:
    def __init__(self, cast: Cast, observed: Settings, change: Settings, is_reference: bool = False) -> None:
        self.cast, self.observed, self.change = cast, observed, change
        self.weights: dict[str, Tensor] = {}
        """The stand-ins for what trains."""
        self.is_reference = is_reference
        self.trainable = cast.subject.trainable()
        self._trains = set(map(id, self.trainable.values()))
        self._made: dict[int, Tensor] = {}
        self._is_copied = self._is_sharded = False
        chosen = set(change.get("float32_modules") or ())
        self._wide = [it for it, name in cast.names.items() if {name, type(it).__name__} & chosen]
        self._in_wide = {inner for module in self._wide for inner in module.modules()}
        self._own = set(cast.subject.outer.modules())
        self._live: list[tuple[Tensor, Tensor]] = []

    def unmatched(self) -> list[str]:
        known = {word for module, name in self.cast.names.items() for word in (name, type(module).__name__)}
        return [word for word in self.change.get("float32_modules") or () if word not in known]

    def bytes_needed(self) -> int:
        """For the copies of what does not train."""
        needed = 0
        for module in self.cast.modules:
            for tensor in module._parameters.values():
                if tensor is not None and id(tensor) not in self._trains:
                    dtype = self._dtype_for(tensor, module)
                    needed += tensor.numel() * dtype.itemsize if dtype != tensor.dtype else 0
        return needed

    @contextlib.contextmanager
    def set_up(self, is_for_update: bool) -> Iterator[Bench]:
        """Unless it is for an update, a stand-in shares the memory of a weight that keeps its dtype."""
        modules = [it for it in self.cast.modules if not _hooks.is_scripted(it)]
        self._is_copied = is_for_update
        RECORDER.tape.devices.update(it.device for it in self.cast.subject.model.parameters() if not it.is_meta)
        with contextlib.ExitStack() as stack:
            stack.enter_context(borrowed([*modules, *self.cast.owners.values()]))
            stack.enter_context(unwrapped(modules))
            stack.enter_context(randomness_restored(RECORDER.tape.devices))
            stack.enter_context(torch.inference_mode(False))
            stack.callback(self._made.clear)
            stack.callback(self.weights.clear)
            for module in modules:
                self._replace_tensors(module)
            for name, live in self.trainable.items():
                self.weights[name] = self._stand_in_for(live, self.cast.subject.model)
            # Code may hold a weight from before, as a penalty's list does.
            self._live = [(live, self.weights[name]) for name, live in self.trainable.items() if live.is_leaf]
            for live, _ in self._live:
                stack.callback(setattr, live, "grad", live.grad)
                live.grad = None
            stack.callback(self._live.clear)
            self._apply_settings(modules, stack)
            yield self

    @contextlib.contextmanager
    def set_up_as_it_is(self) -> Iterator[Bench]:
        """For a sharded model, which keeps its own weights and gets no gradients."""
        self._is_sharded = True
        buffers = [it for it in self.cast.subject.model.buffers() if is_plain(it) and size_of(it) <= tape.MOST_BYTES]
        before = [it.clone() for it in buffers]
        with borrowed(self.cast.owners.values()), unwrapped([]), randomness_restored(RECORDER.tape.devices):
            try:
                yield self
            finally:
                for buffer, kept in zip(buffers, before, strict=True):
                    # An expanded buffer cannot be written to, so it has not changed.
                    with contextlib.suppress(RuntimeError):
                        buffer.detach().copy_(kept)

    def stand_in(self, tensor: Tensor) -> Tensor:
        """For a tensor that the step took from outside its modules."""
        if id(tensor) in self._made:
            return self._made[id(tensor)]
        if isinstance(tensor, nn.Parameter):
            return self._stand_in_for(tensor, self.cast.subject.model)
        if not is_plain(tensor):
            return tensor
        # The step may work on it in place, which a leaf that requires grad forbids.
        return tensor.detach().requires_grad_(tensor.requires_grad).to(self._data_dtype(tensor.dtype), copy=True)

    def recast(self, tensor: Tensor) -> Tensor:
        """For a module's input, which the loop may have cast to the dtype that the model had."""
        return tensor if isinstance(tensor, nn.Parameter) else tensor.to(self._data_dtype(tensor.dtype))

    def in_live_terms(self, found: Pass) -> Pass:
        """A pass that was recorded on this bench, with the live weights in place of their stand-ins."""
        live = {id(stand_in): weight for weight, stand_in in self._live}
        for entry in found.entries:
            entry.arguments = mapped(entry.arguments, lambda tensor: live.get(id(tensor), tensor))
        return found

    def gather_gradients(self) -> None:
        for live, stand_in in self._live:
            if live.grad is not None and live is not stand_in:
                gradient, live.grad = live.grad.to(stand_in.dtype), None
                stand_in.grad = gradient if stand_in.grad is None else stand_in.grad + gradient

    @contextlib.contextmanager
    def around_entry(self) -> Iterator[None]:
        """Adds autocast to a forward pass that had none."""
        wanted = _dtype(self.change.get("autocast")) if self.observed.get("autocast", "none") == "none" else None
        with contextlib.ExitStack() as stack:
            for device_type in {it.type for it in RECORDER.tape.devices} if wanted else ():
                stack.enter_context(torch.autocast(device_type, wanted))
            if self._is_sharded:
                stack.enter_context(torch.no_grad())
            yield

    def _data_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if not dtype.is_floating_point or dtype.itemsize == 1:
            return dtype
        if self.is_reference:
            return torch.promote_types(dtype, torch.float32)
        is_models = dtype == _dtype(self.observed.get("dtype")) and dtype.itemsize == 2
        return _dtype(self.change.get("dtype")) or dtype if is_models else dtype

    def _dtype_for(self, tensor: Tensor, module: nn.Module) -> torch.dtype:
        dtype, observed, change = tensor.dtype, self.observed, self.change
        if not dtype.is_floating_point or dtype.itemsize == 1 or hasattr(tensor, "quant_state") or not is_plain(tensor):
            return dtype
        if self.is_reference or module in self._in_wide:
            return torch.promote_types(dtype, torch.float32)
        if module not in self._own or not isinstance(tensor, nn.Parameter) and dtype.itemsize > 2:
            return dtype
        key = "dtype"
        if id(tensor) in self._trains and ("trainable_dtype" in observed or "trainable_dtype" in change):
            key = "trainable_dtype"
        was = _dtype(observed.get(key, observed.get("dtype")))
        return _dtype(change.get(key)) or dtype if dtype == was else dtype

    def _stand_in_for(self, tensor: Tensor, module: nn.Module) -> Tensor:
        if id(tensor) not in self._made:
            dtype, trains = self._dtype_for(tensor, module), id(tensor) in self._trains
            made = tensor
            if (tensor.requires_grad or dtype != tensor.dtype) and is_plain(tensor):
                made = nn.Parameter(tensor.detach().to(dtype, copy=trains and self._is_copied), tensor.requires_grad)
                # A weight that no optimizer holds would only take memory for its gradient.
                made.requires_grad_(tensor.requires_grad and (trains or not self._trains))
            self._made[id(tensor)] = made
        return self._made[id(tensor)]

    def _replace_tensors(self, module: nn.Module) -> None:
        for name, parameter in module._parameters.items():
            if parameter is not None:
                module._parameters[name] = self._stand_in_for(parameter, module)
        for name, buffer in module._buffers.items():
            if buffer is not None and is_plain(buffer) and size_of(buffer) <= tape.MOST_BYTES:
                copied = buffer.detach().to(self._dtype_for(buffer, module), copy=True)
                # The step that broke has written to these, and while training nothing reads them.
                if module.training and name in ("running_mean", "running_var"):
                    copied.nan_to_num_(1.0, 1.0, 1.0)
                module._buffers[name] = self._made.setdefault(id(buffer), copied)
        # A 4-bit layer has a dtype of its own to compute in.
        if isinstance(dtype := vars(module).get("compute_dtype"), torch.dtype):
            module.compute_dtype = torch.float32 if module in self._in_wide else self._data_dtype(dtype)

    def _apply_settings(self, modules: list[nn.Module], stack: contextlib.ExitStack) -> None:
        change = self.change
        if "autocast" in change or self.is_reference:
            wanted = None if self.is_reference else _dtype(change["autocast"])
            stack.enter_context(Patches()).wrap(torch.autocast, "__enter__", functools.partial(_autocast_as, wanted))
        if "attention" in change:
            configs = {id(it): it for module in modules if hasattr(it := vars(module).get("config"), "model_type")}
            stack.enter_context(borrowed(configs.values()))
            for config in configs.values():
                config._attn_implementation = change["attention"]
        is_recast = self.is_reference or bool({"dtype", "trainable_dtype", "autocast", "float32_modules"} & {*change})
        for module in modules:
            if (is_recast or self.observed.get("master_weights")) and _takes_one_dtype(module):
                module.register_forward_pre_hook(_match_weight)
            # A LightningModule's step reports to its trainer.
            if hasattr(type(module), "log_dict"):
                vars(module).update(log=_nothing, log_dict=_nothing)
        for module in self._wide:
            vars(module)["forward"] = functools.partial(_in_float32, module.forward)


def _dtype(name: object) -> torch.dtype | None:
    return getattr(torch, name) if name in ("float16", "bfloat16", "float32", "float64") else None


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _autocast_as(dtype: torch.dtype | None, original: Callable[..., Any], context: Any) -> Any:
    before = context._enabled, context.fast_dtype
    if context._enabled:
        context._enabled, context.fast_dtype = dtype is not None, dtype or context.fast_dtype
    try:
        return original(context)
    finally:
        context._enabled, context.fast_dtype = before


def _takes_one_dtype(module: nn.Module) -> bool:
    kinds = (nn.Linear, nn.modules.conv._ConvNd, nn.LayerNorm, nn.GroupNorm)
    weight = module._parameters.get("weight")
    return isinstance(module, kinds) and type(weight) is nn.Parameter and weight.is_floating_point()


def _match_weight(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Casts an input that the layer would refuse, as PEFT does for an adapter and FSDP for a whole model."""
    weight: Any = module.weight
    given = args[0] if args else None
    if not isinstance(given, Tensor) or not given.is_floating_point() or _hooks.autocast_of(given.device.type):
        return None
    is_allowed = isinstance(module, (nn.LayerNorm, nn.GroupNorm)) and weight.dtype == torch.float32 and given.is_cpu
    return None if is_allowed else (given.to(weight.dtype), *args[1:])


def _in_float32(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    narrow: list[torch.dtype] = []

    def widen(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point() and tensor.element_size() == 2:
            narrow.append(tensor.dtype)
            return tensor.float()
        return tensor

    args, kwargs = mapped((args, kwargs), widen)
    with contextlib.ExitStack() as stack:
        for device_type in {it.type for it in RECORDER.tape.devices if _hooks.autocast_of(it.type)}:
            stack.enter_context(torch.autocast(device_type, enabled=False))
        returned = forward(*args, **kwargs)
    return mapped(returned, lambda it: it.to(narrow[0]) if narrow and it.dtype == torch.float32 and it.ndim else it)
