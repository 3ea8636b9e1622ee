"""`capture`: records the one step inside a `with` block."""

from __future__ import annotations

import contextlib
import logging
import shlex
from pathlib import Path
from types import TracebackType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ._again.inquiry import Findings, inquire
from ._again.program import batch_of
from ._batch import Batch
from ._check import StrPath
from ._credentials import describe
from ._follow.observer import Observer, Seen
from ._follow.recorder import RECORDER
from ._follow.tape import Pass
from ._health import Probe, are_finite
from ._ranks.team import Team
from ._record import Record
from ._report import AuditError
from ._subject import Optimizers, Subject, own_folder
from ._trace import Trace

_log = logging.getLogger("ckpt_audit")


def capture(model: nn.Module, optimizer: Optimizers, path: StrPath) -> Capture:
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
        self.seen, self.calls = Seen(), {}
        self._record, self._trace = Record(self.subject, self.path), Trace(self.subject)
        self._team, self._findings = Team("capture"), Findings()
        self._finished: Seen | None = None
        self._passes: list[Pass] = []
        self._later_steps = 0
        self._is_compiled = self._is_examined = False
        self._trace.start()
        self.start_observing()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._trace.stop()
        seen = self._finished or self.seen
        try:
            # A device that can no longer be read is dealt with below.
            with contextlib.suppress(RuntimeError), RECORDER.suspended():
                if not self._is_examined and isinstance(error, (Exception, type(None))):
                    self._examine(seen, has_raised=error is not None)
        finally:
            self.stop_observing()
        if error is None:
            if self._later_steps:
                _log.warning(
                    "%s holds only the first of %d steps; `watch` follows a run", self.path, self._later_steps + 1
                )
            if not self._batch().calls and self._record.outcome == "not-called":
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
        trace = self._findings.trace if self._is_compiled else self._trace
        facts |= self._findings.to_json()
        try:
            self._record.publish(seen, self._batch(), trace, **facts)
        except AuditError:
            raise
        except RuntimeError as error:
            facts = {"exception": describe(error)} | facts
            Record(self.subject, self.path).publish(Seen(), self._batch(True), trace, is_brief=True, **facts)
            return error
        return None

    def _batch(self, is_device_lost: bool = False) -> Batch:
        # The tape has what a trace misses, such as the labels of a loss outside the model, but holds less.
        seen = self._finished or self.seen
        has_passes = 0 < seen.backward_passes == len(self._passes) and all(found.roots for found in self._passes)
        is_taped = self._is_compiled or has_passes and not is_device_lost
        return batch_of(self._passes, is_device_lost) if is_taped else self._trace.batch

    def before_backward(self, roots: list[Tensor]) -> None:
        self._trace.claim_rest(roots)

    def on_compiled(self) -> None:
        """Hooks would be compiled with it. Its modules are measured by running the step again."""
        self._is_compiled |= self._finished is None
        self._trace.stop()

    def before_update(self, optimizer: Optimizer, may_skip: bool) -> bool:
        if self._finish(optimizer):
            is_skipped = self._examine(self.seen, is_skippable=may_skip) and may_skip
            self._record.outcome = "skipped"
            if not is_skipped:
                self._record.keep_before_update()
        return True

    def after_update(self, optimizer: Optimizer) -> None:
        if not self._later_steps and self._record.outcome != "skipped":
            self._record.keep_after_update()

    def after_skip(self, optimizer: Optimizer) -> None:
        if self._finish(optimizer):
            self._record.outcome = "skipped"
            self._examine(self.seen, is_skippable=True)

    def _finish(self, optimizer: Optimizer) -> bool:
        """Ends the passes of a step, and says whether it was the first."""
        self._later_steps = max(self._later_steps, self.calls[id(optimizer)] - 1)
        if self._finished is not None:
            return False
        self._finished = self.seen
        self._trace.stop()
        return True

    def _examine(self, seen: Seen, is_skippable: bool = False, has_raised: bool = False) -> bool:
        """Runs the step again if it broke, while the weights are as they were. Says whether its gradients did."""
        self._is_examined = True
        last = RECORDER.last_pass() if has_raised else RECORDER.tape.loose_end()
        self._passes = [last] if last and (has_raised and not last.roots or not seen.passes) else list(seen.passes)
        readers = self._team if self.subject.is_sharded and not has_raised else Team()
        probes = [Probe.of(list(seen.losses)), Probe.of(self.subject.gradients())]
        has_loss, has_gradients = are_finite(probes, readers)
        is_routine = (is_skippable or has_raised) and seen.loss_scale is not None and seen.loss_scale.item() > 1
        is_broken = not has_loss or not has_gradients and not is_routine
        is_unsound = not seen.passes and (self._is_compiled or self._trace.has_non_finite())
        # Only the ranks that see it would come to gather a sharded model.
        readers = Team() if is_unsound and not is_broken else readers
        if is_broken or self._passes and (has_raised or self._is_compiled or is_unsound):
            team = self._team if is_broken and not has_raised else readers
            tries = is_broken or has_raised or is_unsound
            self._findings = inquire(self.subject, seen, self._passes, team.those_here(), None, has_raised, tries)
        return not has_gradients
