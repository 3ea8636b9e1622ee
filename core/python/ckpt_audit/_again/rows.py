"""Narrows a fault down to the rows that are enough to cause it."""

from __future__ import annotations

from collections.abc import Sequence

from .._follow.tape import Pass
from . import program
from .bench import Bench
from .locate import Found, locate
from .program import Choice

# Most are on a small part of one micro-batch.
_MOST_RUNS = 96


class Search:
    def __init__(self, bench: Bench, found: Pass, fault: Found, scale: float) -> None:
        self.repeats = False
        """Whether the step's code takes no smaller batch, so that rows are repeated to fill it."""
        self._bench, self._pass, self._fault, self._scale = bench, found, fault, scale
        self._size = program.row_count(found)
        self._known: dict[tuple[int, ...], bool] = {tuple(range(self._size)): True}

    def culprits(self) -> list[int]:
        """Rows from 0, without which the others are free of the fault. None, if there are too many to find."""
        found: list[int] = []
        rest = list(range(self._size))
        while rest and self._fails(rest):
            found += self._narrow(rest, rest)
            rest = [row for row in rest if row not in found]
        is_exhausted = len(self._known) >= _MOST_RUNS
        return sorted(found) if not is_exhausted or len(found) * 4 < self._size else []

    def _narrow(self, rows: list[int], among: list[int]) -> list[int]:
        halves = [rows[: len(rows) // 2], rows[len(rows) // 2 :]]
        failing = [half for half in halves if len(rows) > 1 and self._fails(half)]
        if failing:
            return [
                row for half in failing for row in self._narrow(half, among) if len(self._known) < _MOST_RUNS
            ] or failing[0]
        # It takes several together, as two equal rows make a distance of 0.
        width = max(1, len(rows) // 4)
        while len(rows) > 1:
            for start in reversed(range(0, len(rows), width)):
                if (fewer := rows[:start] + rows[start + width :]) and self._fails(fewer):
                    rows = fewer
            if width == 1:
                break
            width //= 2
        # Some may be there only because any other row would do, as beside a short one that is padded.
        needed = [row for row in rows if len(rows) > 1 and not self._fails([it for it in among if it != row])]
        return needed or rows

    def _fails(self, rows: Sequence[int]) -> bool:
        key = tuple(rows)
        if key not in self._known and len(self._known) < _MOST_RUNS:
            try:
                self._known[key] = self._recurs(Choice(key, self.repeats))
            except Exception:
                if self.repeats:
                    raise
                # Batch normalisation refuses one row, and takes any more.
                self.repeats = len(key) > 1
                self._known[key] = self._recurs(Choice(key, repeats=True))
        return self._known.get(key, False)

    def _recurs(self, choice: Choice) -> bool:
        has_raised = self._fault.spoils == "exception"
        again = locate(self._bench, [self._pass], self._scale, [choice], has_raised=has_raised)
        return again is not None and self._fault.origin.is_like(again.origin)
