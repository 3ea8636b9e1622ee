"""The model and its optimizers, out of their wrappers."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from . import _hooks
from ._check import StrPath
from ._folder import require_replaceable
from ._ranks import deepspeed
from ._report import AuditError
from ._scratch import sweep
from ._tensors import local

Optimizers: TypeAlias = Optimizer | Sequence[Optimizer] | None
# By class, where each wrapper keeps the module that does the work.
_INNER = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "OptimizedModule": "_orig_mod",
    "_FabricModule": "_forward_module",
}
_NOT_IN_NAMES = {"_fsdp_wrapped_module", "_orig_mod", "_checkpoint_wrapped_module"}


class Subject:
    def __init__(self, model: nn.Module, optimizer: Optimizers) -> None:
        if torch.__version__ < "2.4":
            raise AuditError(f"PyTorch {torch.__version__} lacks the hooks that are needed; use 2.4 or later")
        if not isinstance(model, nn.Module):
            raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
        self.outer = _outermost(model)
        """With the wrappers that split it among ranks."""
        self.engine: Any = next((it for it in self.outer.modules() if deepspeed.is_engine(it)), None)
        while (inner := inner_of(model)) is not None:
            model = inner
        self.model: nn.Module = model

        given = [] if optimizer is None else list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        self.optimizers: list[Optimizer] = [unwrap_optimizer(it) for it in given]
        if self.engine is not None and given:
            self.optimizers = [deepspeed.inner_optimizer(self.engine)]
        for it in self.optimizers:
            if not hasattr(it, "_optimizer_step_pre_hooks"):
                raise TypeError(f"the optimizer must be a torch.optim.Optimizer or a list, not {type(it).__name__}")
        self.known: dict[str, Any] = {} if self.engine is None else deepspeed.settings(self.engine)
        """Settings that its tensors do not show."""
        self.is_sharded = self.engine is not None or any(map(_is_shard, self.outer.parameters()))

    def is_in_lockstep(self) -> bool:
        """Whether every rank has to take every step. Under DDP's `join` one may run out of rows."""
        is_replicated = (
            isinstance(self.outer, DistributedDataParallel) and self.outer.process_group.size() == ranks()[1]
        )
        return self.is_sharded or is_replicated and not self.outer._join_config.enable

    def modules(self) -> Iterator[tuple[str, nn.Module]]:
        """Each module that takes hooks and is no wrapper, once, by its first name."""
        for name, module in self.model.named_modules():
            if not _hooks.is_scripted(module) and inner_of(module) is None:
                yield _plain(name), module

    def parameters(self) -> dict[str, Tensor]:
        return {_plain(name): it for name, it in self.model.named_parameters()}

    def buffers(self) -> dict[str, Tensor]:
        return {_plain(name): it for name, it in self.model.named_buffers()}

    def groups(self) -> list[dict[str, Any]]:
        if self.engine is not None and self.optimizers:
            return deepspeed.groups(self.engine)
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def state_of(self, parameter: Tensor) -> dict[str, Any]:
        states = (state_table(it).get(parameter) for it in self.optimizers)
        return next(filter(None, states), {})

    def weights_of(self, optimizer: Optimizer) -> list[Tensor]:
        """This rank's part of what the optimizer changes."""
        groups = self.groups() if self.engine is not None else optimizer.param_groups
        return [local(it) for group in groups for it in group["params"] if it.requires_grad]

    def gradients(self, optimizer: Optimizer | None = None) -> list[Tensor]:
        if self.engine is not None:
            return deepspeed.gradients(self.engine)
        groups = self.groups() if optimizer is None else optimizer.param_groups
        return [gradient for group in groups for it in group["params"] if (gradient := it.grad) is not None]

    def trainable(self) -> dict[str, Tensor]:
        """What the optimizers may change, in their order. One from outside the model is named by its position."""
        names = {id(parameter): name for name, parameter in self.parameters().items()}
        held = [parameter for group in self.groups() for parameter in group["params"]]
        found: dict[int, tuple[str, Tensor]] = {}
        for position, it in enumerate(held):
            if it.requires_grad or it.grad is not None:
                found.setdefault(id(it), (names.get(id(it), f"parameter#{position}"), it))
        return dict(found.values())

    def frozen(self) -> dict[str, Tensor]:
        trainable = self.trainable()
        return {name: parameter for name, parameter in self.parameters().items() if name not in trainable}


def inner_of(module: nn.Module) -> nn.Module | None:
    """The module that a wrapper passes its calls to."""
    names = (_INNER.get(kind.__name__) for kind in type(module).__mro__)
    return next((module._modules.get(name) for name in names if name), None)


def unwrap_optimizer(optimizer: Any) -> Any:
    """accelerate and Lightning wrap the optimizer that does the work."""
    while type(optimizer).__module__.startswith(("accelerate.", "lightning.", "pytorch_lightning.")):
        inner = getattr(optimizer, "optimizer", None)
        if inner is None:
            break
        optimizer = inner
    return optimizer


def working_optimizer(optimizer: Optimizer) -> Optimizer:
    """ZeroRedundancyOptimizer leaves this rank's share of the work to another."""
    return getattr(optimizer, "optim", optimizer)


def state_table(optimizer: Optimizer) -> dict[Tensor, dict[str, Any]]:
    return working_optimizer(optimizer).state


def instances(kind: type) -> list[Any]:
    """Every object of this class in the process. It takes a fraction of a second."""
    return [it for it in gc.get_objects() if issubclass(type(it), kind)]


def _is_shard(parameter: Tensor) -> bool:
    return local(parameter) is not parameter or hasattr(parameter, "_fsdp_flattened")


def _outermost(model: nn.Module) -> nn.Module:
    """DDP, FSDP 1 and DeepSpeed keep what they know in a wrapper, which Trainer and users may not pass on."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return model
    wrappers = [it for it in instances(nn.Module) if "_modules" in vars(it) and inner_of(it) is not None]
    around = [it for it in wrappers if any(inside is model for inside in it.modules())]
    return max(around, key=lambda it: sum(1 for _ in it.modules()), default=model)


def _plain(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _NOT_IN_NAMES)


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
