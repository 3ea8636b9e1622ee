"""The model and the optimizer, out of their wrappers, and the refusal of those that cannot be followed."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ._check import StrPath
from ._folder import require_replaceable
from ._report import AuditError
from ._scratch import sweep

_SHARDED = "each rank holds only a part of the weights; capture on one device or under DDP, or audit a checkpoint"
# By the start of a class's full name, so that none of these has to be imported.
_REFUSED = {
    "torch.distributed.fsdp": f"FSDP is not supported: {_SHARDED}",
    "torch.distributed._composable.fsdp": f"FSDP is not supported: {_SHARDED}",
    "fairscale": f"FairScale is not supported: {_SHARDED}",
    "deepspeed.runtime": f"DeepSpeed is not supported: {_SHARDED}",
    "accelerate.utils.deepspeed": f"DeepSpeed is not supported: {_SHARDED}",
    "torch.distributed.tensor": f"FSDP and tensor parallelism are not supported: {_SHARDED}",
    "torch.distributed.optim": "a sharded optimizer is not supported: capture with the plain optimizer that it wraps",
    "torch._dynamo": "torch.compile is not supported: it fuses the modules that are to be watched; turn it off",
}


class Subject:
    def __init__(self, model: nn.Module, optimizer: Optimizer | None) -> None:
        if torch.__version__ < "2.4":
            raise AuditError(f"PyTorch {torch.__version__} lacks the hooks that are needed; use 2.4 or later")
        _refuse_class_of(model)
        _refuse_class_of(optimizer)
        if not isinstance(model, nn.Module):
            raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
        while isinstance(model, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
            model = model.module if not _is_threaded(model) else _refuse_threads()
        self.model: nn.Module = model
        self.optimizer: Optimizer | None = unwrap_optimizer(optimizer)
        _refuse_class_of(self.optimizer)
        if self.optimizer is not None and not hasattr(self.optimizer, "_optimizer_step_pre_hooks"):
            raise TypeError(f"the optimizer must be one torch.optim.Optimizer or None, not {type(optimizer).__name__}")

        if _is_scripted(model):
            raise AuditError("TorchScript is not supported: its modules take no hooks; give the model before scripting")
        for module in model.modules():
            _refuse_class_of(module)
            if _is_threaded(module):
                _refuse_threads()
            if getattr(module, "_compiled_call_impl", None) is not None:
                raise AuditError(_REFUSED["torch._dynamo"])
        for parameter in model.parameters():
            _refuse_class_of(parameter)
            if hasattr(parameter, "ds_id"):
                raise AuditError(_REFUSED["deepspeed.runtime"])

    def modules(self) -> Iterator[tuple[str, nn.Module]]:
        """Each module that takes hooks, once, by its first name."""
        return ((name, it) for name, it in self.model.named_modules() if not _is_scripted(it))

    def groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups if self.optimizer is not None else []

    def gradients(self) -> list[Tensor]:
        return [gradient for group in self.groups() for it in group["params"] if (gradient := it.grad) is not None]

    def trainable(self) -> dict[str, Tensor]:
        """What the optimizer may change, in its order. A parameter from outside the model is named by its position."""
        names = {id(parameter): name for name, parameter in self.model.named_parameters()}
        held = [parameter for group in self.groups() for parameter in group["params"]]
        found: dict[int, tuple[str, Tensor]] = {}
        for position, it in enumerate(held):
            if it.requires_grad or it.grad is not None:
                found.setdefault(id(it), (names.get(id(it), f"parameter#{position}"), it))
        return dict(found.values())

    def frozen(self) -> dict[str, Tensor]:
        trainable = self.trainable()
        return {name: parameter for name, parameter in self.model.named_parameters() if name not in trainable}


def unwrap_optimizer(optimizer: Any) -> Any:
    """accelerate and Lightning wrap the optimizer that does the work."""
    while type(optimizer).__module__.startswith(("accelerate.", "lightning.", "pytorch_lightning.")):
        inner = getattr(optimizer, "optimizer", None)
        if inner is None:
            break
        optimizer = inner
    return optimizer


def _refuse_class_of(value: object) -> None:
    for kind in type(value).__mro__:
        for start, reason in _REFUSED.items():
            if kind.__module__.startswith(start):
                raise AuditError(reason)


def _is_scripted(module: nn.Module) -> bool:
    return any(kind.__name__ == "ScriptModule" for kind in type(module).__mro__)


def _is_threaded(module: nn.Module) -> bool:
    return isinstance(module, nn.DataParallel) and len(module.device_ids) > 1


def _refuse_threads() -> nn.Module:
    raise AuditError("DataParallel over several devices is not supported: it runs copies of the model; use DDP")


def ranks() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(size)) if rank.isdigit() and size.isdigit() else (0, 1)


def own_folder(path: StrPath) -> Path:
    """Where this process writes, checked now so that a long run does not find out at its end."""
    rank, size = ranks()
    folder = Path(path).expanduser().resolve()
    folder = folder / f"rank-{rank}" if size > 1 else folder
    require_replaceable(folder)
    sweep(folder)
    return folder
