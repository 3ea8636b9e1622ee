"""The training settings as they were observed, in the vocabulary of `--set`."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ._follow.observer import Seen
from ._subject import Subject, working_optimizer
from ._tensors import dtype_name

# From the least range and precision to the most.
_DTYPES = ("float16", "bfloat16", "float32", "float64")


def observe(subject: Subject, seen: Seen, autocasts: Iterable[str] = ()) -> dict[str, Any]:
    """A key that is absent was not seen, and one that is `None` was seen to be off."""
    trainable, frozen = subject.trainable(), subject.frozen()
    sizes = _sizes([*trainable.values(), *frozen.values()])
    recipe: dict[str, Any] = {"dtype": sizes.most_common(1)[0][0]} if sizes else {}
    if own := _sizes(trainable.values()):
        narrowest = min(own, key=_DTYPES.index)
        is_adapter = any("lora" in name.lower() for name in trainable) or 2 * own.total() < sizes.total()
        if is_adapter or narrowest != recipe["dtype"]:
            recipe["trainable_dtype"] = narrowest
    autocasts = {*autocasts, *map(dtype_name, seen.autocasts)}
    recipe["autocast"] = next((name for name in _DTYPES[:2] if name in autocasts), "none")
    recipe["quantize"] = _quantization(subject.model)
    attention = getattr(getattr(subject.model, "config", None), "_attn_implementation", None)
    if isinstance(attention, str):
        recipe["attention"] = "eager" if attention == "eager" else "sdpa"
    if seen.backward_passes:
        recipe["loss_scale"] = "none" if seen.scaler is None else "dynamic"
        recipe["grad_accum"] = seen.backward_passes
    if subject.optimizers:
        recipe["optimizer"] = algorithm(working_optimizer(subject.optimizers[0]))
        recipe["max_grad_norm"] = seen.max_grad_norm if math.isfinite(seen.max_grad_norm or 0) else None
    return recipe | subject.known


def _sizes(tensors: Iterable[Tensor]) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        if dtype_name(tensor.dtype) in _DTYPES and not hasattr(tensor, "quant_state"):
            sizes[dtype_name(tensor.dtype)] += tensor.numel()
    return sizes


def _quantization(model: nn.Module) -> str:
    for module in model.modules():
        weight = (dict(module._buffers.items()) | dict(module._parameters.items())).get("weight")
        if type(module).__name__.endswith("4bit") or hasattr(weight, "quant_state"):
            return "nf4"
        if type(module).__name__.endswith("8bitLt") or weight is not None and weight.dtype == torch.int8:
            return "int8"
    return "none"


def algorithm(optimizer: Optimizer) -> str:
    """The name of the class that steps. Another library's Adam is told apart by the state that it keeps."""
    stepper = next(kind for kind in type(optimizer).__mro__ if _has_own_step(kind))
    name = stepper.__name__.lower()
    if stepper.__module__.startswith("torch.optim."):
        return "adamw" if name == "adam" and optimizer.param_groups[0].get("decoupled_weight_decay") else name
    name = type(optimizer).__name__.lower()
    if "adam" not in name:
        return name
    moments = [
        (parameter, value)
        for parameter, state in optimizer.state.items()
        for key, value in state.items()
        if key in ("exp_avg_sq", "state2") and isinstance(value, Tensor)
    ]
    if "8bit" in name or any(value.element_size() == 1 for _, value in moments):
        return "adamw-8bit"
    if type(optimizer).__module__.startswith("deepspeed."):
        return "adamw" if getattr(optimizer, "adam_w_mode", True) else "adam"
    if "32bit" in name or any(value.element_size() > parameter.element_size() for parameter, value in moments):
        return "adamw-32bit"
    if not moments:
        return "other"
    return "adamw" if "adamw" in name or optimizer.param_groups[0].get("decoupled_weight_decay") else "adam"


def _has_own_step(kind: type) -> bool:
    """PyTorch gives every subclass a hooked `step`, which may only wrap the inherited one."""
    step = vars(kind).get("step")
    return step is not None and step.__qualname__.endswith(f"{kind.__name__}.step") or kind is Optimizer
