"""Where DeepSpeed keeps gradients, parameter groups and the loss scale. Nothing here imports it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._tensors import tensors_in

is_in_backward = False
"""Whether the engine's own `backward` is running, which has been noted already."""


@contextlib.contextmanager
def in_backward() -> Iterator[None]:
    global is_in_backward
    is_in_backward = True
    try:
        yield
    finally:
        is_in_backward = False


def is_engine(value: object) -> bool:
    return any(kind.__name__ == "DeepSpeedEngine" for kind in type(value).__mro__)


def inner_optimizer(engine: Any) -> Optimizer:
    optimizer = engine.optimizer
    return vars(optimizer).get("optimizer", optimizer)


def settings(engine: Any) -> dict[str, Any]:
    """What its config sets and no tensor of the model shows."""
    found: dict[str, Any] = {}
    half = "float16" if engine.fp16_enabled() else "bfloat16" if engine.bfloat16_enabled() else None
    if half and engine.optimizer is not None and engine.optimizer is not inner_optimizer(engine):
        # Older versions lack these options.
        options = (getattr(engine, f"{it}_master_weights_and_gradients", bool) for it in ("fp16", "bf16"))
        found |= {"master_weights": True, "master_dtype": half if any(it() for it in options) else "float32"}
    if half == "float16" and not engine.dynamic_loss_scale():
        found["loss_scale"] = engine.loss_scale()
    return found


def loss_scale(engine: Any) -> Tensor | None:
    if not engine.fp16_enabled():
        return None
    scale = getattr(engine.optimizer, "loss_scale", None) or getattr(engine.optimizer, "cur_scale", 1.0)
    return torch.tensor(float(scale), device="cpu")


def least_scale(engine: Any) -> float:
    return float(getattr(getattr(engine.optimizer, "loss_scaler", None), "min_scale", 1))


def groups(engine: Any) -> list[dict[str, Any]]:
    """The optimizer's groups with the model's own parameters, in place of the flat ones that it steps."""
    options, known = inner_optimizer(engine).param_groups, vars(engine.optimizer)
    members = next((known[key] for key in ("bit16_groups", "fp16_groups", "bf16_groups") if key in known), None)
    if members is None:
        return options
    places = known.get("sub_group_to_group_id") or range(len(members))
    return [
        {**group, "params": [it for part, some in enumerate(members) if places[part] == at for it in some]}
        for at, group in enumerate(options)
    ]


def gradients(engine: Any) -> list[Tensor]:
    """This rank's share, summed over the ranks and not yet unscaled."""
    known = vars(engine.optimizer)
    if known.get("cpu_offload") or known.get("offload_optimizer"):
        masters = known.get("single_partition_of_fp32_groups") or known["fp32_partitioned_groups_flat"]
        return [it.grad for it in masters if it is not None and it.grad is not None]
    for key in ("averaged_gradients", "fp32_groups_gradients_flat"):
        if key in known:
            return [it for _, it in tensors_in(known[key])]
    return [it.grad for it in engine.module.parameters() if it.grad is not None]


@contextlib.contextmanager
def update_dropped(engine: Any) -> Iterator[None]:
    """The engine goes through its whole step, which clears its buffers, and its optimizer does nothing."""
    for gradient in gradients(engine):
        # It asserts that their norm is above 0, and never clears the padding among them.
        gradient.detach().nan_to_num_(*[2**-10] * 3)
    attributes = vars(inner_optimizer(engine))
    own, attributes["step"] = attributes.get("step"), lambda *_, **__: None
    try:
        yield
    finally:
        del attributes["step"]
        if own is not None:
            attributes["step"] = own
