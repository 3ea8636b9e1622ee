"""The parameters of a sharded model, each with how to gather it. Gathering is a collective."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed, nn

from .._subject import Subject
from .._tensors import local
from . import deepspeed


@dataclass
class Sharded:
    places: list[tuple[nn.Module, str]]
    """Several, if it is tied."""
    held: Tensor
    """What an optimizer's group lists for it."""
    count: int
    dtype: torch.dtype
    """What the passes compute it in."""
    gather: Callable[[], Tensor]
    state: dict[str, Any]
    """This rank's, which may be another tensor's or absent. Only its keys and numbers count."""
    gather_state: Callable[[str], Tensor]


def parameters_of(subject: Subject) -> list[Sharded]:
    flat = list(_of_fsdp_1(subject))
    taken = {(id(module), name) for it in flat for module, name in it.places}
    places: dict[Tensor, list[tuple[nn.Module, str]]] = {}
    for module in subject.outer.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None and name != "_flat_param" and (id(module), name) not in taken:
                places.setdefault(parameter, []).append((module, name))
    if subject.engine is not None:
        return [_of_deepspeed(subject, parameter, at) for parameter, at in places.items()]
    dtypes = _dtypes_of_fsdp_2(subject)
    return flat + [_of_dtensor(subject, it, at, dtypes.get(at[0][0]) or it.dtype) for it, at in places.items()]


def _whole(tensor: Any) -> Tensor:
    return (tensor if local(tensor) is tensor else tensor.full_tensor()).detach()


def _of_dtensor(subject: Subject, parameter: Tensor, at: list[tuple[nn.Module, str]], dtype: torch.dtype) -> Sharded:
    state = subject.state_of(parameter)
    dtype = dtype if parameter.is_floating_point() else parameter.dtype
    return Sharded(
        at, parameter, parameter.numel(), dtype, lambda: _whole(parameter), state, lambda k: _whole(state[k])
    )


def _dtypes_of_fsdp_2(subject: Subject) -> dict[nn.Module, torch.dtype | None]:
    dtypes: dict[nn.Module, torch.dtype | None] = {}
    # An inner unit comes later, and has the last word.
    for unit in subject.outer.modules():
        if hasattr(type(unit), "_get_fsdp_state"):
            unit.reshard()
            dtypes |= dict.fromkeys(unit.modules(), unit._get_fsdp_state()._mp_policy.param_dtype)
    return dtypes


def _of_fsdp_1(subject: Subject) -> Iterator[Sharded]:
    for handle in filter(None, (vars(unit).get("_handle") for unit in subject.outer.modules())):
        flat = handle.flat_param
        for at, (info, shape, part) in enumerate(
            zip(flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True)
        ):
            place = info.module, info.param_name
            tied = [it for it in flat._shared_param_infos if (it.prim_module, it.prim_param_name) == place]
            held = flat._params[at] if handle._use_orig_params else flat
            state = subject.state_of(held)
            gather = functools.partial(_gather_flat, handle, shape, part)
            yield Sharded(
                [place, *((it.module, it.param_name) for it in tied)],
                held,
                shape.numel(),
                handle._fwd_bwd_param_dtype if flat.is_floating_point() else flat.dtype,
                functools.partial(gather, held),
                state,
                functools.partial(lambda gather, state, key: gather(state.get(key)), gather, state),
            )


def _gather_flat(handle: Any, shape: torch.Size, part: Any, own: Tensor | None) -> Tensor:
    whole = torch.zeros(shape.numel(), dtype=handle.flat_param.dtype, device=handle.device)
    if part.in_shard and own is not None:
        start = 0 if handle._use_orig_params else part.offset_in_shard
        values = own.detach().reshape(-1)[start : start + part.numel_in_shard]
        whole[part.intra_param_start_idx : part.intra_param_end_idx + 1] = values
    if handle.uses_sharded_strategy:
        distributed.all_reduce(whole, group=handle.process_group)
    return whole.view(shape)


def _of_deepspeed(subject: Subject, parameter: Any, at: list[tuple[nn.Module, str]]) -> Sharded:
    library = sys.modules["deepspeed"]
    own = deepspeed.inner_optimizer(subject.engine).state
    is_split = hasattr(parameter, "ds_id") or hasattr(parameter, "_hp_mapping")
    state: dict[str, Any] = (
        next(iter(own.values()), {}) if is_split and parameter.requires_grad else own.get(parameter, {})
    )

    def gather() -> Tensor:
        if not hasattr(parameter, "ds_id"):
            return parameter.detach()
        with library.zero.GatheredParameters([parameter]):
            return parameter.detach().clone()

    def gather_state(key: str) -> Tensor:
        return library.utils.safe_get_full_optimizer_state(parameter, key) if is_split else state[key]

    count = getattr(parameter, "ds_numel", parameter.numel())
    return Sharded(at, parameter, count, parameter.dtype, gather, state, gather_state)
