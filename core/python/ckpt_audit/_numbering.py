"""A step's number, and what else only its trainer knows."""

from __future__ import annotations

import sys
from typing import Any

import torch

from ._follow.observer import UNDER_WAY, Observer

_AUTOCASTS = {"fp16": torch.float16, "bf16": torch.bfloat16}


def numbers_of(counted: int) -> dict[str, Any]:
    """As a manifest has them: the step from 0 and, under a trainer, as that one's log numbers it."""
    trainer = UNDER_WAY.trainer()
    if trainer is None:
        return {"step_number": counted}
    if hasattr(trainer, "lightning_module"):
        return {"step_number": trainer.global_step, "logged_step": trainer.global_step}
    return {"step_number": trainer.state.global_step, "logged_step": trainer.state.global_step + 1}


def name_of(numbers: dict[str, Any]) -> str:
    return f"step {numbers.get('logged_step', numbers['step_number'])}"


def is_trainers_last() -> bool:
    state: Any = getattr(UNDER_WAY.trainer(), "state", None)
    return hasattr(state, "max_steps") and state.global_step + 1 == state.max_steps


def note_trainer(observer: Observer) -> None:
    trainer = UNDER_WAY.trainer()
    if trainer is None or hasattr(trainer, "lightning_module"):
        return
    observer.subject.known |= {"framework": "transformers", "batch_size": trainer.args.per_device_train_batch_size}
    # In a compiled model, accelerate's autocast is part of the graph and is never entered.
    if "_original_forward" in vars(observer.subject.model) and not observer.seen.autocasts:
        chosen = sys.modules["accelerate.state"].AcceleratorState._shared_state.get("_mixed_precision")
        observer.seen.autocasts.update([_AUTOCASTS[chosen]] if chosen in _AUTOCASTS else [])
