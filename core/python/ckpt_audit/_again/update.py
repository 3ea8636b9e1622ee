"""An optimizer's twin: the same class and options, stepping other tensors."""

from __future__ import annotations

import contextlib
import copy
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._subject import Subject, state_table, working_optimizer

_OF_GROUP = ("eps", "betas", "weight_decay", "momentum", "fused")
# What a scheduler, a scaler or a hook has put on the live one.
_NOT_COPIED = {"param_groups", "state", "step", "grad_scale", "found_inf"}
_CLASSES = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam, "sgd": torch.optim.SGD}


def twin_of(
    optimizer: Optimizer,
    groups: list[dict[str, Any]],
    state: dict[Tensor, dict[str, Any]],
    known: dict[int, Any] | None = None,
) -> Optimizer:
    """`known` maps the ids of live objects to what the twin has in their place."""
    source = working_optimizer(optimizer)
    if type(source).__module__.startswith("deepspeed.") and "Adam" in type(source).__name__:
        # Its kernels keep state of their own, which a twin would share.
        return _afresh("adamw" if getattr(source, "adam_w_mode", True) else "adam", groups, state)
    twin = object.__new__(type(source))
    twin.param_groups, twin.state = groups, defaultdict(dict, state)
    known = {**(known or {}), id(source): twin, id(source.param_groups): groups, id(source.state): twin.state}
    for key, value in vars(source).items():
        if key.endswith("_hooks"):
            vars(twin)[key] = OrderedDict()
        elif key not in _NOT_COPIED:
            vars(twin)[key] = value
            if len(known) > 3 and not isinstance(value, nn.Module):
                with contextlib.suppress(Exception):
                    vars(twin)[key] = copy.deepcopy(value, known)
    return twin


def twins_for(
    subject: Subject, stepped: Mapping[Tensor, Tensor], change: Mapping[str, Any], at_peak: bool
) -> list[Optimizer]:
    """Optimizers for the tensors that `stepped` gives for the live weights, with a copy of the live state."""
    known: dict[int, Any] = {id(module): module for module in subject.model.modules()}
    known |= {id(it): it for it in subject.model.parameters()} | {id(live): it for live, it in stepped.items()}
    groups = [group for optimizer in subject.optimizers for group in optimizer.param_groups]
    highest = max((_rate(group, True) for group in groups), default=0.0)
    any_decays = any(group.get("weight_decay") for group in groups)
    twins, left = [], dict(stepped)
    for optimizer in subject.optimizers:
        own: list[dict[str, Any]] = []
        state: dict[Tensor, dict[str, Any]] = {}
        for group in optimizer.param_groups:
            # A wrapper and the optimizer inside it list the same weights.
            members = {live: left.pop(live) for live in group["params"] if live in left}
            options = {
                key: copy.deepcopy(value) for key, value in group.items() if key not in ("params", "param_names")
            }
            options |= {key: change[key] for key in _OF_GROUP if key in change and key in group}
            if any_decays and not group.get("weight_decay"):
                options["weight_decay"] = group.get("weight_decay", 0.0)
            if "lr" in change:
                options["lr"] = change["lr"] * (_rate(group, True) / highest if highest else 1.0)
            elif at_peak and isinstance(group.get("lr"), (float, int, Tensor)):
                options["lr"] = _rate(group, True)
            own += [{**options, "params": list(members.values())}] if members else []
            live_state = state_table(optimizer)
            state |= {it: _state_for(live_state[live], live, it) for live, it in members.items() if live in live_state}
        if own:
            chosen = change.get("optimizer")
            twins.append(_afresh(chosen, own, {}) if chosen else twin_of(optimizer, own, state, known))
    return twins


def _rate(group: Mapping[str, Any], at_peak: bool) -> float:
    """A warm-up starts at or near 0, where no fix could be judged."""
    keys = ("lr", "initial_lr", "max_lr") if at_peak else ("lr",)
    return max(float(group.get(key) or 0) for key in keys)


def _state_for(state: dict[str, Any], live: Tensor, stepped: Tensor) -> dict[str, Any]:
    def copied(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return copy.deepcopy(value)
        if value.shape != live.shape or not value.ndim:
            return value.clone()
        return value.to(stepped.device, stepped.dtype if value.dtype == live.dtype else value.dtype, copy=True)

    return {key: copied(value) for key, value in state.items()}


def _afresh(name: str, groups: list[dict[str, Any]], state: dict[Tensor, dict[str, Any]]) -> Optimizer:
    if name not in _CLASSES:
        raise ValueError(f"only {', '.join(_CLASSES)} can stand in for the run's own optimizer")
    keys = ("params", "lr", "initial_lr", "weight_decay", *(("momentum",) if name == "sgd" else ("betas", "eps")))
    made = _CLASSES[name]([{key: group[key] for key in keys if key in group} for group in groups])
    made.state.update(state)
    return made
