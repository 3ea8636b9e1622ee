"""Lets one rank run a step again while the others do not: they are taken to hold what this one holds."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, distributed

from .._patches import Patches
from .._tensors import tensors_in

_REFUSED = "send recv recv_anysource alltoall alltoall_base all_to_all_single scatter gather gather_single".split()


class _Done:
    def wait(self, *_: Any) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _reduce(group: Any, tensors: Any, options: Any = None) -> None:
    if options is None or options.reduceOp == distributed.ReduceOp.SUM:
        for _, tensor in tensors_in(tensors):
            tensor.detach().mul_(group.size()) if tensor.dtype != torch.bool else None


def _gather(group: Any, outputs: Any, inputs: list[Tensor], *_: Any) -> None:
    for some, own in zip(outputs, inputs, strict=True):
        for output in some:
            output.detach().copy_(own.detach())


def _gather_into(group: Any, output: Tensor, own: Tensor, *_: Any) -> None:
    output.detach().view(group.size(), -1).copy_(own.detach().reshape(1, -1))


def _scatter_sum(group: Any, outputs: list[Tensor], inputs: Any, *_: Any) -> None:
    for output, parts in zip(outputs, inputs, strict=True):
        output.detach().copy_(parts[group.rank()] * group.size())


def _scatter_sum_into(group: Any, output: Tensor, parts: Tensor, *_: Any) -> None:
    _scatter_sum(group, [output.view(-1)], [parts.reshape(group.size(), -1)])


def _refuse(*_: Any, **__: Any) -> None:
    raise RuntimeError("it exchanges tensors with other ranks")


_STAND_INS: dict[str, Callable[..., None]] = {
    "barrier": _nothing,
    "broadcast": _nothing,
    "reduce": _reduce,
    "allreduce": _reduce,
    "allreduce_coalesced": _reduce,
    "allgather": _gather,
    "_allgather_base": _gather_into,
    "all_gather_single": _gather_into,
    "reduce_scatter": _scatter_sum,
    "_reduce_scatter_base": _scatter_sum_into,
    "reduce_scatter_single": _scatter_sum_into,
    **dict.fromkeys(_REFUSED, _refuse),
}


@contextlib.contextmanager
def alone() -> Iterator[None]:
    def stand_in(instead: Callable[..., None]) -> Callable[..., _Done]:
        def around(_: object, *args: Any, **kwargs: Any) -> _Done:
            instead(*args, **kwargs)
            return _Done()

        return around

    with Patches() as patches:
        if distributed.is_available() and distributed.is_initialized():
            for name, instead in _STAND_INS.items():
                patches.wrap(distributed.ProcessGroup, name, stand_in(instead))
            # These reach other ranks without a method of the group.
            for name in ("all_reduce", "all_gather_tensor", "reduce_scatter_tensor", "all_to_all_single"):
                patches.wrap_if_loaded(f"torch.distributed._functional_collectives:{name}", _refuse)
        yield
