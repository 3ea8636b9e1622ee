"""Checks the weights after each update, and can undo the first."""

from __future__ import annotations

import contextlib
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from ._health import Probe, are_finite
from ._ranks.team import Team
from ._record import Record
from ._subject import Subject
from ._tensors import all_finite, count_non_finite, local

_log = logging.getLogger("ckpt_audit")


@dataclass
class Ruin:
    numbers: dict[str, Any]
    undone: Record | None = None
    """The step as it was before the update, if the weights have been put back."""


class Updates:
    def __init__(self, subject: Subject, path: Path, may_undo: bool) -> None:
        self.unread: Probe | None = None
        """Of the last update. On a GPU, reading it waits for the next step's gradients."""
        self._subject, self._path = subject, path
        self._may_undo = may_undo and subject.engine is None
        self._numbers: dict[str, Any] = {}
        self._copy: Record | None = None
        self._proven: set[int] = set()
        self._born_bad: set[int] = set()

    def before(self, optimizer: Optimizer) -> None:
        """The first update is the one that a wrong dtype or eps ruins, and the only one that is worth a copy."""
        if id(optimizer) in self._proven:
            return
        weights = self._subject.weights_of(optimizer)
        if not all_finite(weights):
            self._born_bad.update(id(it) for it in weights if not all_finite([it]))
        if not self._may_undo:
            self._proven.add(id(optimizer))
            return
        self._copy = Record(self._subject, self._path)
        try:
            self._copy.keep_before_update(with_gradients=False)
        except OSError as error:
            self._copy.draft.discard()
            self._copy.outcome = "not-called"
            _log.warning("The first update cannot be undone, as no copy fits beside %s: %s", self._path, error)

    def after(self, optimizer: Optimizer, numbers: dict[str, Any], team: Team) -> Ruin | None:
        weights = [it for it in self._subject.weights_of(optimizer) if id(it) not in self._born_bad]
        self.unread, self._numbers = Probe.of(weights).beside(self.unread), numbers
        copy, self._copy = self._copy, None
        ruin = self.read(team) if copy is not None or self.unread.is_free_to_read else None
        if copy is None:
            return ruin
        if ruin is None or not all(team.exchange(copy.outcome == "stopped").values()):
            copy.draft.discard()
            self._proven.add(id(optimizer))
            return ruin
        # On a full disk the sample of the new weights is lost, and the verdict is not.
        with contextlib.suppress(OSError):
            copy.keep_after_update()
        copy.undo_update()
        return Ruin(numbers, copy)

    def read(self, team: Team) -> Ruin | None:
        return None if self.unread is None else self.take(are_finite([self.unread], team)[0])

    def take(self, is_finite: bool) -> Ruin | None:
        """The verdict on `unread`, which was read together with other things."""
        self.unread = None
        return None if is_finite else Ruin(self._numbers)

    def ruined(self) -> dict[str, int]:
        named = ((name, local(it)) for name, it in self._subject.trainable().items())
        return count_non_finite((name, it) for name, it in named if id(it) not in self._born_bad)

    def forget(self) -> None:
        if self._copy is not None:
            self._copy.draft.discard()
        self._copy = self.unread = None
