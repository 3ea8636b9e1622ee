"""Finds the model that some optimizers train, when nobody has named it."""

from __future__ import annotations

from collections.abc import Iterable

from torch import nn
from torch.optim import Optimizer

from .._subject import instances


def model_of(optimizers: list[Optimizer], called: Iterable[nn.Module] = ()) -> nn.Module:
    """The fewest outermost modules that hold their weights or, with no optimizer, those of the modules `called`."""
    wanted = {id(it) for optimizer in optimizers for group in optimizer.param_groups for it in group["params"]}
    wanted = wanted or {id(it) for module in called for it in module.parameters()}
    modules = [it for it in instances(nn.Module) if "_modules" in vars(it)]
    inner = {id(child) for module in modules for child in module._modules.values()}
    held = {root: {id(it) for it in root.parameters()} for root in modules if id(root) not in inner}
    roots: dict[str, nn.Module] = {}
    while held and wanted:
        root = max(held, key=lambda it: (len(held[it] & wanted), len(held[it])))
        if not held[root] & wanted:
            break
        wanted -= held.pop(root)
        name = type(root).__name__
        roots[name if name not in roots else f"{name}{len(roots) + 1}"] = root
    return next(iter(roots.values())) if len(roots) == 1 else nn.ModuleDict(roots)
