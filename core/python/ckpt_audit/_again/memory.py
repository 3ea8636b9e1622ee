"""Whether a copy would fit. A host that runs out of memory kills the training process, and raises nothing."""

from __future__ import annotations

import torch

from .._check import Auditor

# Activations come on top of what is asked about.
_SHARE = 0.8
_ALWAYS = 64 << 20


def has_room(device: torch.device, size: int) -> bool:
    if size <= _ALWAYS:
        return True
    if device.type == "cpu":
        free = Auditor().ask("room")
    elif hasattr(module := getattr(torch, device.type), "mem_get_info"):
        free = module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device)
    else:
        return True
    return free is None or size <= _SHARE * free
