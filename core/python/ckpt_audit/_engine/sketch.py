"""Sketches of one pass's tensors, as the native engine makes them of its own."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn

from .._again.bench import Bench
from .._again.locate import backward, forward
from .._tensors import tensors_in
from .link import Message
from .losses import MicroBatch
from .trainables import plain_name

_ROWS_AT_ONCE = 1024


def sketch_pass(bench: Bench, batch: MicroBatch, how: Message, is_new_adapter: bool) -> dict[str, list[float]]:
    sketches: dict[str, list[float]] = {}
    attended = batch.tensors["attention_mask"].reshape(-1).cpu() != 0
    # An encoder and its decoder have rows of their own, and what pads them is defined.
    is_seq2seq = getattr(getattr(bench.cast.subject.model, "config", None), "is_encoder_decoder", False)

    def take(site: str, what: str, tensor: Tensor | None) -> None:
        # Checkpointing runs a module twice.
        if tensor is not None and tensor.ndim in (2, 3) and (is_seq2seq or tensor.shape[:-1].numel() == len(attended)):
            sketch = _sketch(tensor.detach().flatten(0, -2), None if is_seq2seq else attended, how)
            sketches.setdefault(f"{site} {what} {tensor.shape[-1]}", sketch)

    def look(site: str, is_linear: bool, _: nn.Module, args: tuple[Any, ...], returned: object) -> None:
        output = next((it for _, it in tensors_in(returned)), None)
        take(site, "input", args[0] if is_linear and args else None)
        take(site, "output", output)
        if output is not None and output.requires_grad:
            output.register_hook(functools.partial(take, site, "gradient"))

    with bench.set_up(is_for_update=False):
        for name, module in bench.cast.subject.modules():
            is_adapted, is_part = hasattr(module, "base_layer"), ".base_layer" in name or ".lora_" in name
            # Under any other module's name, the native engine has a value from its inside.
            is_layer = name[-1:].isdigit() and "encoder" not in name and not is_seq2seq
            if not is_part and (is_adapted or is_layer or not module._modules):
                is_linear = is_adapted or "Linear" in type(module).__name__ or "Conv1D" in type(module).__name__
                module.register_forward_hook(functools.partial(look, plain_name(name), is_linear))
        backward(bench, forward(bench, batch.as_pass()), 1.0)
        for name, weight in bench.weights.items():
            if weight.grad is not None and weight.ndim == 2 and not (is_new_adapter and "lora_" in name):
                sketches[f"{plain_name(name)} weight gradient {weight.shape[1]}"] = _sketch(weight.grad, None, how)
    return sketches


def _sketch(matrix: Tensor, kept: Tensor | None, how: Message) -> list[float]:
    """On the host, so that no kernel of the device under suspicion has a part in it."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        table = torch.tensor(how["signs"])[torch.arange(matrix.shape[1]) % len(how["signs"])]
        signs = (table[:, None] // 2 ** torch.arange(how["projections"]) % 2 * 2 - 1).double()
        buckets = torch.zeros(how["buckets"], how["projections"] + 1, dtype=torch.float64)
        rows = torch.arange(len(matrix)) if kept is None else kept.nonzero()[:, 0]
        matrix = matrix.cpu()
        for some in rows.split(_ROWS_AT_ONCE):
            values = matrix[some].double()
            buckets.index_add_(0, some % how["buckets"], torch.cat([values @ signs, (values * values).sum(1, True)], 1))
    return list(buckets.flatten().tolist())
