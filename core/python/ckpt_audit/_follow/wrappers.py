"""The functions that are wrapped while a run is followed. Each wrapper passes on its arguments and its result."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import _hooks
from .._patches import Around, Patches, keep_from_compiler
from .._ranks import deepspeed
from .._subject import unwrap_optimizer
from .._tensors import is_plain, tensors_in
from . import loader
from .observer import OBSERVERS, UNDER_WAY
from .recorder import RECORDER, entry_for, require_probabilities
from .tape import Entry, Pass

Function = Callable[..., Any]
# Their batches hold all the chosen rows, and then all the rejected ones.
_PAIRED_TRAINERS = ("DPOTrainer", "RewardTrainer", "PairwiseTrainer")


@dataclass
class Newcomers:
    """What `audit run` is told, since it has nobody to name the model and the optimizer."""

    on_pass: Callable[[Pass, list[Tensor], Any, Tensor | None], None]
    on_clip: Callable[[list[Tensor], float, Tensor | None], None]
    on_step: Callable[[Any], None]


class _State:
    def __init__(self) -> None:
        self.patches = Patches()
        self.modules_known = 0
        self.newcomers: Newcomers | None = None
        self.is_muted = False
        self.scaled: tuple[Tensor, Any, Tensor] | None = None
        """The loss that a scaler was last given, with the scaler and its scale."""


STATE = _State()


def install(starts_early: bool = True) -> None:
    RECORDER.on_call, RECORDER.on_compiled = _on_call, _on_compiled
    RECORDER.start(starts_early)
    wrap_what_is_loaded()


def uninstall_if_unused() -> None:
    if not OBSERVERS and STATE.newcomers is None:
        RECORDER.stop()
        loader.forget()
        UNDER_WAY.clear()
        STATE.patches.undo()
        STATE.modules_known = 0


def wrap_what_is_loaded() -> None:
    if STATE.modules_known != len(sys.modules):
        STATE.modules_known = len(sys.modules)
        for place, around in _WRAPPERS.items():
            STATE.patches.wrap_if_loaded(place, around)
        keep_from_compiler()


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """For running a step again, which is no part of the training."""
    before, STATE.is_muted = STATE.is_muted, True
    autocasts = set(UNDER_WAY.autocasts)
    try:
        with RECORDER.suspended():
            yield
    finally:
        STATE.is_muted = before
        UNDER_WAY.autocasts.intersection_update(autocasts)


def _on_call() -> None:
    wrap_what_is_loaded()
    # A watch ends with its optimizer.
    uninstall_if_unused()


def _on_compiled() -> None:
    for observer in [] if STATE.is_muted else list(OBSERVERS):
        observer.on_compiled()


def _suspended(original: Function, *args: Any, **kwargs: Any) -> Any:
    with RECORDER.suspended():
        return original(*args, **kwargs)


def _note_pass(roots: list[Tensor], given: list[Tensor | None], weight: float = 1.0, engine: Any = None) -> None:
    found = RECORDER.tape.backward_from(roots, given)
    RECORDER.end_pass()
    found.weight = weight
    scaler, scale = (engine, deepspeed.loss_scale(engine)) if engine is not None else (None, None)
    losses = [root.detach() * weight for root in roots if root.numel() == 1 and is_plain(root)]
    scaled, STATE.scaled = STATE.scaled, None
    if scaled is not None:
        loss, scaler, scale = scaled
        losses = [loss.clone()] if loss.numel() == 1 and is_plain(loss) else []
    for observer in list(OBSERVERS):
        observer.note_pass(found, losses, scaler, scale)
    if STATE.newcomers is not None:
        STATE.newcomers.on_pass(found, losses, scaler, scale)


@torch._disable_dynamo
def _backward(original: Function, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
    with RECORDER.suspended():
        roots = [tensor for _, tensor in tensors_in(tensors)]
        if not STATE.is_muted:
            if not _hooks.in_backward() and not deepspeed.is_in_backward:
                given = [grad_tensors] if isinstance(grad_tensors, Tensor) else list(grad_tensors or [])
                _note_pass(roots, given if len(given) == len(roots) else [None] * len(roots))
            for observer in list(OBSERVERS):
                observer.before_backward(roots)
        return original(tensors, grad_tensors, *args, **kwargs)


def _note_clip(parameters: list[Tensor], max_norm: float, norm: Tensor | None) -> None:
    gradients = [gradient for it in parameters if (gradient := it.grad) is not None]
    for observer in [] if STATE.is_muted else list(OBSERVERS):
        observer.note_clip(gradients, max_norm, norm)
    if STATE.newcomers is not None and not STATE.is_muted:
        STATE.newcomers.on_clip(gradients, max_norm, norm)


def _clip(original: Function, parameters: Any, max_norm: float, total_norm: Tensor, *args: Any, **kwargs: Any) -> Any:
    with RECORDER.suspended():
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        returned = original(parameters, max_norm, total_norm, *args, **kwargs)
        _note_clip(parameters, max_norm, total_norm)
        return returned


def _clip_shards(original: Function, model: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
    with RECORDER.suspended():
        norm = original(model, max_norm, *args, **kwargs)
        _note_clip(list(model.parameters()), max_norm, norm)
        return norm


def _scale(original: Function, scaler: Any, outputs: Any) -> Any:
    if not scaler.is_enabled() or not isinstance(outputs, Tensor) or STATE.is_muted:
        return original(scaler, outputs)
    with RECORDER.suspended():
        scaled = original(scaler, outputs)
        # On the tape the loss stays unscaled, so that another scale can be tried.
        if (slot := RECORDER.tape.slot_of(outputs)) is not None:
            RECORDER.tape.name(scaled, slot)
        STATE.scaled = outputs.detach(), scaler, scaler._scale.clone()
        return scaled


def _scaler_step(original: Function, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    inner = unwrap_optimizer(optimizer)
    if not scaler.is_enabled() or STATE.is_muted:
        return original(scaler, optimizer, *args, **kwargs)
    if STATE.newcomers is not None:
        STATE.newcomers.on_step(inner)
    following = [it for it in OBSERVERS if inner in it.subject.optimizers and it.subject.engine is None]
    before = [it.calls.get(id(inner), 0) for it in following]
    returned = original(scaler, optimizer, *args, **kwargs)
    for observer, calls in zip(following, before, strict=True):
        if observer.calls.get(id(inner), 0) == calls and observer in OBSERVERS:
            observer.calls[id(inner)] = calls + 1
            observer.end_update(inner, was_called=False)
    return returned


def _autocast(original: Function, context: Any) -> Any:
    if context._enabled and torch.is_grad_enabled():
        UNDER_WAY.autocasts.add(context.fast_dtype)
    return original(context)


def _whole(original: Function, *args: Any, **kwargs: Any) -> Any:
    """A function whose operations mean nothing apart from it, such as one with a backward pass of its own."""
    if not RECORDER.is_outside:
        return original(*args, **kwargs)
    return RECORDER.call(Entry(original), original, args, kwargs)


def _compiled(original: Function, callback: Any) -> Any:
    # This frame and that of the wrapper lie between.
    RECORDER.pass_compiled(sys._getframe(2))
    return original(callback)


def _has_other_hooks(original: Function) -> Any:
    with RECORDER.suspended():
        return original()


def _generate(original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
    def sample(multinomial: Function, *args: Any, **kwargs: Any) -> Any:
        require_probabilities(*args, **kwargs)
        return multinomial(*args, **kwargs)

    def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
        with Patches() as patches:
            if RECORDER.tape.has_accelerator:
                patches.wrap(torch, "multinomial", sample)
            return original(model, *args, **kwargs)

    if not RECORDER.is_outside:
        return generate(model, *args, **kwargs)
    return RECORDER.call(entry_for(model, generate), functools.partial(generate, model), args, kwargs)


@contextlib.contextmanager
def _recording(owner: Any, name: str, sides: int = 1) -> Iterator[None]:
    """Makes one entry of a trainer's own loss function, whose branches and switches a tape of operations would miss."""
    method, own = getattr(owner, name), vars(owner).get(name)

    @functools.wraps(method)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        # Under DDP, Lightning calls it from within the wrapper's forward.
        return RECORDER.call(Entry(method, sides=sides), method, args, kwargs)

    vars(owner)[name] = recorded
    try:
        yield
    finally:
        del vars(owner)[name]
        if own is not None:
            vars(owner)[name] = own


def _trainer_step(original: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    UNDER_WAY.trainer = weakref.ref(trainer)
    is_paired = any(kind.__name__.endswith(_PAIRED_TRAINERS) for kind in type(trainer).__mro__)
    try:
        with _recording(trainer, "compute_loss", 2 if is_paired else 1):
            return original(trainer, *args, **kwargs)
    except Exception as error:
        # Trainer tells its callbacks of none.
        for observer in list(OBSERVERS):
            observer.on_error(error)
        raise


def _lightning_step(original: Function, strategy: Any, *args: Any, **kwargs: Any) -> Any:
    module = strategy.lightning_module
    UNDER_WAY.trainer = weakref.ref(module.trainer)
    if not module.automatic_optimization:
        return original(strategy, *args, **kwargs)
    with RECORDER.suspended(), _recording(module, "training_step"):
        return original(strategy, *args, **kwargs)


def _deepspeed_backward(original: Function, engine: Any, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
    with RECORDER.suspended(), deepspeed.in_backward():
        is_divided = kwargs.get("scale_wrt_gas", True)
        _note_pass([loss], [None], 1 / engine.gradient_accumulation_steps() if is_divided else 1.0, engine)
        return original(engine, loss, *args, **kwargs)


def _deepspeed_step(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
    if STATE.newcomers is not None:
        STATE.newcomers.on_step(engine)
    following = [it for it in OBSERVERS if it.subject.engine is engine]
    optimizer, is_wanted = deepspeed.inner_optimizer(engine), True
    for observer in following:
        observer.seen.max_grad_norm = engine.gradient_clipping() or None
        is_wanted &= observer.begin_update(optimizer, may_skip=deepspeed.loss_scale(engine) is not None)
    with muted(), contextlib.nullcontext() if is_wanted else deepspeed.update_dropped(engine):
        returned = original(engine, *args, **kwargs)
    for observer in following:
        observer.end_update(optimizer)
    return returned


def _uncaught(original: Function, kind: type, error: BaseException, *args: Any) -> Any:
    original(kind, error, *args)
    for observer in list(OBSERVERS):
        observer.on_error(error)


_LIGHTNING = ("lightning.pytorch", "pytorch_lightning")
_WRAPPERS: dict[str, Around] = {
    "sys:excepthook": _uncaught,
    "torch:Tensor.backward": torch._disable_dynamo(_suspended),
    "torch.autograd:backward": _backward,
    "torch.autograd:Function.apply": _whole,
    "torch._functorch.apis:vmap_impl": _whole,
    "torch._functorch.eager_transforms:grad_and_value_impl": _whole,
    # `clip_grad_norm_` looks these up at each call, however it was imported itself.
    "torch.nn.utils.clip_grad:_get_total_norm": _suspended,
    "torch.nn.utils.clip_grad:_clip_grads_with_norm_": _clip,
    "torch.nn.utils:clip_grads_with_norm_": _clip,
    "torch.amp:GradScaler.scale": _scale,
    "torch.amp:GradScaler.step": _scaler_step,
    "torch:autocast.__enter__": _autocast,
    "torch._dynamo.eval_frame:_maybe_set_eval_frame": _compiled,
    "torch.nn.modules.module:_has_any_global_hook": _has_other_hooks,
    "torch.utils.data.dataloader:_BaseDataLoaderIter._next_index": loader.next_index,
    "torch.utils.data.dataloader:_BaseDataLoaderIter.__next__": loader.next_batch,
    "torch.distributed.fsdp.sharded_grad_scaler:ShardedGradScaler.scale": _scale,
    "torch.distributed.fsdp:FullyShardedDataParallel.clip_grad_norm_": _clip_shards,
    "transformers.generation.utils:GenerationMixin.generate": _generate,
    "transformers.trainer:Trainer.training_step": _trainer_step,
    "deepspeed.runtime.engine:DeepSpeedEngine.backward": _deepspeed_backward,
    "deepspeed.runtime.engine:DeepSpeedEngine._take_model_step": _deepspeed_step,
    **{f"{package}.strategies.strategy:Strategy.training_step": _lightning_step for package in _LIGHTNING},
}
