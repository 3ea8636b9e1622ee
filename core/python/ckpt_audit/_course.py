"""The losses of a watched run, which the binary judges as it would a trainer's log."""

from __future__ import annotations

import json
import math
import statistics
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from ._check import Auditor
from ._health import Probe
from ._report import AuditError, AuditFailed, Report
from ._tensors import is_plain
from ._verdict import audit, failing, summary

# The binary is asked only when the last few losses are this far above the lowest few, which no verdict needs less than.
_WINDOW, _WORTH_ASKING = 3, 1.5
_LEAST_STEPS_BETWEEN = 10
_MOST_KEPT = 1 << 16
# The other options are about a model or its data.
_OF_A_LOG = ("--policy", "--no-policy", "--plugin", "--python", "--no-builtin", "--fail-on", "--set=loss=")


def total_of(losses: list[Tensor]) -> Tensor | None:
    """A step's loss, from those of its micro-batches."""
    if not losses or not all(is_plain(it) and it.numel() == 1 for it in losses):
        return None
    return torch.stack([it.detach().reshape(()).to(losses[0].device, torch.float32) for it in losses]).sum()


class Course:
    def __init__(self, auditor: Auditor, copy: Path | None = None) -> None:
        """Each entry is also appended to the file `copy`."""
        self.failure: AuditFailed | None = None
        """The latest verdict, if it is a failure."""
        self._auditor = Auditor([flag for flag in auditor.flags if flag.startswith(_OF_A_LOG)], auditor.folder)
        self._copy = copy
        self._lines: list[str] = []
        self._recent: list[float] = []
        self._lowest = math.inf
        self._steps = self._next_question = self._judged = 0
        self._is_beyond_doubt = False

    def probe(self) -> Probe:
        """Not finite once the run is past saving, so that every rank learns of it at the same step."""
        return Probe.of([torch.tensor(math.nan, device="cpu")] if self._is_beyond_doubt else [])

    def add(self, step: int, loss: float, rate: object) -> None:
        if not math.isfinite(loss):
            return
        line = json.dumps({"step": step, "loss": loss} | ({"lr": rate} if isinstance(rate, float) else {})) + "\n"
        self._lines.append(line)
        if len(self._lines) > _MOST_KEPT:
            del self._lines[1 : _MOST_KEPT // 2 : 2]
        if self._copy is not None:
            try:
                with self._copy.open("a") as copy:
                    copy.write(line)
            except OSError:
                self._copy = None
        self._steps += 1
        self._recent = [*self._recent[1 - _WINDOW :], loss]
        self._lowest = min(self._lowest, statistics.median(self._recent))
        if self._steps >= self._next_question and self.judge():
            self._next_question = self._steps + max(_LEAST_STEPS_BETWEEN, self._steps // 50)

    def judge(self) -> bool:
        """Brings `failure` up to date. Says whether that took a question."""
        if self._judged == self._steps:
            return False
        if not 0 < _WORTH_ASKING * self._lowest < statistics.median(self._recent):
            self.failure = None
            return False
        self._judged, self.failure = self._steps, None
        if (report := self._ask()) is not None and failing(report):
            self.failure = AuditFailed(f"the run has diverged.\n\n{summary(report)}", report, None)
            self._is_beyond_doubt = any(it.evidence.get("is_beyond_doubt") for it in report.findings)
        return True

    def _ask(self) -> Report | None:
        try:
            with tempfile.TemporaryDirectory() as folder:
                log = Path(folder, "losses.jsonl")
                log.write_text("".join(self._lines))
                return audit(Auditor([*self._auditor.flags, f"--log={log}"], self._auditor.folder), None)[0]
        except (OSError, AuditError):
            return None
