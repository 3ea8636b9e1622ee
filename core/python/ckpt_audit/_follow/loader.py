"""Which rows of its dataset a batch holds. A sample of each batch is kept, to know it by later."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .._tensors import is_plain, tensors_in
from .recorder import RECORDER

_SAMPLE = 512
_PENDING = "_ckpt_audit_indices"
# Trainer fetches all the micro-batches of a step before it runs one.
_recent: deque[tuple[list[int], list[tuple[torch.Size, Tensor]]]] = deque(maxlen=1024)


def next_index(original: Callable[..., Any], iterator: Any) -> Any:
    indices = original(iterator)
    # Workers are given their indices well ahead.
    vars(iterator).setdefault(_PENDING, {})[getattr(iterator, "_send_idx", 0)] = indices
    return indices


def next_batch(original: Callable[..., Any], iterator: Any) -> Any:
    with RECORDER.suspended():
        batch = original(iterator)
        with contextlib.suppress(Exception):
            indices = vars(iterator).get(_PENDING, {}).pop(getattr(iterator, "_rcvd_idx", 1) - 1, None)
            is_known = isinstance(indices, list) and getattr(iterator, "_in_order", True)
            if is_known and all(isinstance(index, int) for index in indices):
                tensors = [it for _, it in tensors_in(batch) if it.is_cpu and it.ndim and is_plain(it)]
                _recent.append((indices, [(it.shape, _sample(it)) for it in tensors[:8]]))
    return batch


def indices_of(tensors: Iterable[Tensor], rows: int) -> list[int] | None:
    """Those of the batch that these tensors came from, if no other batch fits them as well."""
    given = [(it.shape, _sample(it).cpu()) for it in tensors if it.ndim and is_plain(it)]

    def likeness(samples: list[tuple[torch.Size, Tensor]]) -> int:
        pairs = ((kept, seen) for shape, kept in samples for other, seen in given if shape == other)
        # One that is the same throughout, as a mask often is, tells nothing.
        return sum(_are_same(kept.to(seen.dtype), seen) and not _are_same(seen[1:], seen[:-1]) for kept, seen in pairs)

    scores = [(likeness(samples), indices) for indices, samples in _recent if len(indices) == rows]
    best = max((score for score, _ in scores), default=0)
    found = {tuple(indices) for score, indices in scores if score == best}
    return list(found.pop()) if best and len(found) == 1 else None


def forget() -> None:
    _recent.clear()


def _sample(tensor: Tensor) -> Tensor:
    # An odd stride does not keep to one column.
    return tensor.detach().reshape(-1)[:: tensor.numel() // _SAMPLE | 1].clone()


def _are_same(one: Tensor, other: Tensor) -> bool:
    return bool(((one == other) | (one != one) & (other != other)).all())
