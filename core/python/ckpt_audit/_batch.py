"""What the model was called with, and the same as rows for the label rules."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from ._safetensors import is_storable, on_host
from ._tensors import size_of, tensors_in

_MOST_BYTES = 1 << 30
_MOST_CALLS = 1024
_IDS = ("input_ids", "ids", "idx", "tokens", "token_ids")
_LABELS = ("labels", "targets")


def name_arguments(
    function: Callable[..., Any] | None, module: nn.Module | None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The arguments by the names that the function or the module's `forward` gives them, or else by position."""
    try:
        declared = inspect.signature(module.forward if module is not None else function or print).parameters.values()
    except (TypeError, ValueError):
        declared = {}.values()
    names = [it.name for it in declared if it.kind in (it.POSITIONAL_ONLY, it.POSITIONAL_OR_KEYWORD)]
    named = {**{names[at] if at < len(names) else str(at): value for at, value in enumerate(args)}, **kwargs}
    # This is how Trainer's `compute_loss` gets what it gives to the model.
    if module is None and "model" in named and isinstance(named.get("inputs"), Mapping):
        named |= named.pop("inputs")
    return named


class Batch:
    def __init__(self) -> None:
        self.calls: list[dict[str, Tensor]] = []
        self.counts_step_labels = False
        self._room = _MOST_BYTES

    def add(self, arguments: Mapping[str, Any]) -> None:
        # Trainer passes this to divide the loss by the labels of the whole step.
        self.counts_step_labels |= arguments.get("num_items_in_batch") is not None
        if len(self.calls) < _MOST_CALLS:
            self.calls.append({})
            for name, tensor in sorted(tensors_in(arguments), key=lambda found: size_of(found[1])):
                if is_storable(tensor) and size_of(tensor) <= self._room:
                    self._room -= size_of(tensor)
                    self.calls[-1][name] = on_host(tensor, copy=True)

    def tensors(self) -> dict[str, Tensor]:
        return {f"{at}/{name}": tensor for at, call in enumerate(self.calls) for name, tensor in call.items()}

    def rows(self, config: dict[str, Any], has_failed: bool) -> Iterator[list[dict[str, Any]]]:
        """The rows of each call that had token ids and labels."""
        lengths_may_differ = has_failed or config.get("is_encoder_decoder")
        vocabulary = config.get("vocab_size") or (config.get("text_config") or {}).get("vocab_size") or math.inf
        for call in self.calls:
            by_word = {name.rpartition(".")[2]: it for name, it in call.items() if not it.is_floating_point()}
            ids, labels = (next((by_word[it] for it in names if it in by_word), None) for names in (_IDS, _LABELS))
            if ids is None or labels is None or ids.ndim != 2 or ids.numel() == 0 or labels.shape[:1] != ids.shape[:1]:
                continue
            # A model that took labels of another length adds tokens of its own, such as an image's.
            if labels.shape != ids.shape and labels.ndim != 1 and not (lengths_may_differ and labels.ndim == 2):
                continue
            # A model that took ids from outside its embedding has its own use for them, such as an image's place.
            if not has_failed and (ids.min() < 0 or ids.max().item() >= vocabulary):
                continue
            columns = {"input_ids": ids, "labels": labels}
            mask, positions = by_word.get("attention_mask"), by_word.get("position_ids")
            if mask is not None and mask.shape == ids.shape:
                columns["attention_mask"] = mask
            # With no mask, positions that start again mark the documents of a packed row.
            elif positions is not None and positions.shape == ids.shape and _counts_from_zero(positions):
                columns["position_ids"] = positions
            values = zip(*(column.long().tolist() for column in columns.values()), strict=True)
            yield [dict(zip(columns, row, strict=True)) for row in values]


def _counts_from_zero(positions: Tensor) -> bool:
    return bool((positions[:, 0] == 0).all() and ((positions.diff() == 1) | (positions[:, 1:] == 0)).all())
