"""`watch`: follows a whole run, and keeps the step that goes wrong."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import shlex
from collections import deque
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

from torch import nn
from torch.optim import Optimizer

from ._check import StrPath, check
from ._observer import OBSERVERS, Observer, Seen
from ._record import Record, describe
from ._report import AuditError, AuditFailed, Report
from ._rerun import Passes
from ._subject import Subject, own_folder
from ._tensors import all_finite
from ._trace import Trace

_log = logging.getLogger("ckpt_audit")


def watch(model: nn.Module, optimizer: Optimizer, path: StrPath) -> Watch:
    """From now on, writes the first step that goes wrong to the folder `path`, and raises `AuditFailed`.

    A step goes wrong when its loss or gradients are not finite, and is stopped before it changes the weights. The
    first update is also checked, and is undone if it ruins them. A healthy run writes nothing.
    """
    if optimizer is None:
        raise TypeError("watch() needs the optimizer; for forward passes alone, use capture(model, None, path)")
    return Watch(Subject(model, optimizer), own_folder(path))


class Watch(Observer):
    """What `watch` returns. It need not be kept, and ends with `close` or with a `with` block."""

    path: Path
    """The folder that this process would write."""

    def __init__(
        self,
        subject: Subject,
        path: Path,
        first_step: int = 0,
        recipe: dict[str, Any] | None = None,
        audit: Callable[[Path], Report] = check,
    ) -> None:
        super().__init__(subject)
        self.path = path
        self._step, self._recipe, self._audit = first_step, recipe, audit
        self._first_update: Record | None = None
        # A notebook's cell is often run twice.
        for other in list(OBSERVERS):
            if isinstance(other, Watch) and other._subject.optimizer is subject.optimizer:
                other.close()
        self._passes = Passes(subject)
        self._start_observing()

    def close(self) -> None:
        """Stops watching, and takes every hook off."""
        self._stop_observing()
        self._passes.close()
        self._forget_first_update()

    def __enter__(self) -> Watch:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def _after_backward(self, losses: int) -> None:
        # The loop may train another model too.
        if not self._passes.end_backward():
            self._seen.backward_passes -= 1
            for _ in range(min(losses, len(self._seen.losses))):
                self._seen.losses.pop()

    def _before_update(self) -> None:
        seen, gradients = self._seen, self._subject.gradients()
        # Clipping has read every gradient already, and a finite norm clears them all.
        norms = [seen.grad_norm] if seen.grad_norm is not None and seen.norm_covers(gradients) else []
        is_sound = bool(norms) and all_finite([*seen.losses, *norms]) or all_finite([*seen.losses, *gradients])
        if not is_sound:
            record = Record(self._subject, self.path)
            record.outcome = "stopped"
            what = "gradients are" if all_finite(seen.losses) else "loss is"
            self._fail(record, f"its {what} not finite, and it was stopped before it changed the weights")
        if self._updates == 1:
            self._first_update = Record(self._subject, self.path)
            try:
                self._first_update.keep_before_update()
            except OSError as error:
                self._forget_first_update()
                _log.warning("The first update is not checked, as it cannot be kept beside %s: %s", self.path, error)

    def _after_update(self) -> None:
        if (record := self._first_update) is not None:
            # On a full disk the sample of the new weights is lost, and the verdict is not.
            with contextlib.suppress(OSError):
                record.keep_after_update()
            if record.is_ruinous():
                self._first_update = None
                record.undo_update()
                self._fail(record, "its update made weights NaN or infinite, and was undone")
            self._forget_first_update()
        self._next_step()

    def _after_skip(self) -> None:
        seen = self._seen
        is_loss_finite = all_finite(seen.losses)
        if not is_loss_finite or seen.loss_scale is not None and seen.loss_scale.item() <= 1:
            record = Record(self._subject, self.path)
            record.outcome = "skipped"
            why = "its gradients are not finite even with no loss scale" if is_loss_finite else "its loss is not finite"
            self._fail(record, f"{why}; the weights are as they were")
        self._next_step()

    def _next_step(self) -> None:
        self._step += 1
        self._seen = Seen()
        self._passes.next_step()

    def _forget_first_update(self) -> None:
        if self._first_update is not None:
            self._first_update.draft.discard()
        self._first_update = None

    def _fail(self, record: Record, why: str) -> NoReturn:
        self.close()
        said = f"step {self._step} went wrong: {why}"
        trace = Trace(self._subject)
        facts: dict[str, Any] = {"step_number": self._step, "is_rerun": True}
        try:
            self._rerun(trace)
        except Exception as error:
            facts["exception"] = describe(error)
        if not trace.batch.calls:
            self._passes.copy_batch(trace)
        try:
            record.publish(self._seen, trace, self._recipe, **facts)
        except (OSError, AuditError) as error:
            raise AuditFailed(f"{said}. It could not be written to {self.path}: {error}") from error
        try:
            report: Report | None = self._audit(self.path)
        except AuditError as error:
            report = error.report
        findings = "".join(f"{it}\n" for it in report.findings if it.severity != "note") if report else ""
        advice = f"The step is in {self.path}. To try fixes, run: audit replay {shlex.quote(str(self.path))}"
        raise AuditFailed(f"{said}.\n\n{findings}\n{advice}", report, self.path)

    def _rerun(self, trace: Trace) -> None:
        # Other ranks stop too only when the gradients that they share are bad, and these layers would wait for them.
        is_shared = any(isinstance(module, nn.SyncBatchNorm) for module in self._subject.model.modules())
        if not is_shared or not all_finite(self._subject.gradients()):
            self._passes.rerun(trace)

    def _write_batch(self, path: Path) -> None:
        """Writes the batch of the step under way as a captured step of its own, with no other tensor."""
        trace = Trace(self._subject)
        self._passes.copy_batch(trace)
        # A bad loss is for the watch to explain.
        seen = dataclasses.replace(self._seen, losses=deque())
        Record(self._subject, path).publish(seen, trace, self._recipe, is_brief=True, step_number=self._step)
