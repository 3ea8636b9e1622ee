"""On PYTHONPATH, this stands in for a device whose GELU has a wrong backward kernel."""

from typing import Any

import torch
from torch.nn import functional

gelu = functional.gelu


class Faulty(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x)
        return gelu(x)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient * ctx.saved_tensors[0].sqrt()


functional.gelu = Faulty.apply
