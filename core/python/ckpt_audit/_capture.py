"""`capture`: records the one step inside a `with` block."""

from __future__ import annotations

import logging
import shlex
from pathlib import Path
from types import TracebackType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ._check import StrPath
from ._observer import Observer, Seen
from ._record import Record, describe
from ._report import AuditError
from ._subject import Subject, own_folder
from ._trace import Trace

_log = logging.getLogger("ckpt_audit")


def capture(model: nn.Module, optimizer: Optimizer | None, path: StrPath) -> Capture:
    """Records what happens inside a `with` block, and writes it to the folder `path` when the block ends.

    The block holds one step: any number of forward and backward passes, then the optimizer's step. For forward passes
    alone, as in `generate`, `optimizer` may be `None`. A block that raises is written too.
    """
    return Capture(Subject(model, optimizer), own_folder(path))


class Capture(Observer):
    """What `capture` returns."""

    path: Path
    """The folder that this process writes. Under several ranks it is `rank-N` inside the one that was given."""

    def __init__(self, subject: Subject, path: Path) -> None:
        super().__init__(subject)
        self.path = path

    def __enter__(self) -> Capture:
        self._seen, self._is_updating = Seen(), False
        self._record, self._trace = Record(self._subject, self.path), Trace(self._subject)
        self._finished: Seen | None = None
        self._later_steps = 0
        self._trace.start()
        self._start_observing()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._trace.stop()
        self._stop_observing()
        seen = self._finished or self._seen
        if error is None:
            if self._later_steps:
                _log.warning(
                    "%s holds only the first of %d steps; `watch` follows a run", self.path, self._later_steps + 1
                )
            if not self._trace.batch.calls and self._record.outcome == "not-called":
                self._record.draft.discard()
                raise AuditError("nothing was captured: the block called neither this model nor this optimizer")
            # A GPU reports a failed assert late, perhaps only to this read.
            if (late := self._publish(seen)) is not None:
                self._log_raised()
                raise late
        elif isinstance(error, Exception):
            try:
                self._publish(seen, exception=describe(error))
                self._log_raised()
            except Exception as cause:
                # The block's own exception matters more.
                _log.warning("The step that raised could not be written to %s: %s", self.path, cause)
        else:
            self._record.draft.discard()

    def _log_raised(self) -> None:
        _log.warning("The step that raised is captured; run `audit %s`", shlex.quote(str(self.path)))

    def _publish(self, seen: Seen, **facts: Any) -> RuntimeError | None:
        """Where the device can no longer be read, writes the batch and the measures alone, and returns its error."""
        try:
            self._record.publish(seen, self._trace, **facts)
        except AuditError:
            raise
        except RuntimeError as error:
            facts = {"exception": describe(error)} | facts
            Record(self._subject, self.path).publish(Seen(), self._trace, is_brief=True, **facts)
            return error
        return None

    def _before_backward(self, roots: list[Tensor]) -> None:
        self._trace.claim_rest(roots)

    def _before_update(self) -> None:
        if self._finish():
            self._record.keep_before_update()

    def _after_update(self) -> None:
        if not self._later_steps:
            self._record.keep_after_update()

    def _after_skip(self) -> None:
        if self._finish():
            self._record.outcome = "skipped"

    def _finish(self) -> bool:
        """Ends the passes of a step, and says whether it was the first."""
        if self._finished is not None:
            self._later_steps += 1
            return False
        self._finished, self._seen = self._seen, Seen()
        self._trace.stop()
        return True
