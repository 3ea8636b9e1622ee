"""`AuditCallback`: the gate, the watch and the audit of each save, for a transformers `Trainer`."""

from __future__ import annotations

import dataclasses
import logging
import shlex
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import TrainerCallback

from ._check import FailOn, StrPath, check, several
from ._observer import Seen
from ._place import Place
from ._record import Record
from ._report import AuditError, AuditFailed, Report
from ._scratch import Scratch
from ._subject import Subject, own_folder, ranks
from ._trace import Trace
from ._watch import Watch

_log = logging.getLogger("ckpt_audit")


class AuditCallback(TrainerCallback):
    """Audits the model before training and the first batch before its update, watches the run, and audits each save.

    What fails raises `AuditFailed`, and other warnings are logged once. `path` is where a bad start or step is kept,
    by default `_captured-step` in the output folder, which `push_to_hub` does not upload. The other options are those
    of `check`.
    """

    def __init__(
        self,
        path: StrPath | None = None,
        *,
        settings: Mapping[str, object] | None = None,
        fail_on: FailOn | None = None,
        policy: StrPath | Literal[False] | None = None,
        plugins: StrPath | Iterable[StrPath] = (),
    ) -> None:
        self._path = path
        plugins = several(plugins)
        self._options: dict[str, Any] = {"settings": settings, "fail_on": fail_on, "policy": policy, "plugins": plugins}
        self._watch: Watch | None = None
        self._is_batch_checked = False
        self._logged: set[str] = set()

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._close()
        if args.torch_compile:
            raise AuditError("torch_compile is not supported: it fuses the modules that are to be watched; turn it off")
        if args.n_gpu > 1:
            raise AuditError("DataParallel is not supported: launch with torchrun, or show Trainer one GPU")
        subject = Subject(given["model"], given["optimizer"])
        place = Place(self._path, args)
        _on_first_rank(place.prepare)
        path = own_folder(place.path)
        known = {"framework": "transformers"}

        def gate() -> None:
            planned = {
                "autocast": "float16" if args.fp16 else "bfloat16" if args.bf16 else "none",
                "loss_scale": "dynamic" if args.fp16 else "none",
                "max_grad_norm": args.max_grad_norm or None,
                "batch_size": args.per_device_train_batch_size,
                "grad_accum": args.gradient_accumulation_steps,
            }
            self._gate(
                path, "the model", lambda at: Record(subject, at).publish(Seen(), Trace(subject), known | planned)
            )

        _on_first_rank(gate)
        self._watch = Watch(subject, path, state.global_step, known, self._audit)
        self._is_batch_checked = False

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if (watch := self._watch) is not None and not self._is_batch_checked:
            self._is_batch_checked = True
            self._closing(lambda: self._gate(watch.path, "the first batch", watch._write_batch))

    def on_save(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        def audit_save() -> None:
            folder = Path(args.output_dir) / f"checkpoint-{state.global_step}"
            try:
                self._judge(self._audit(folder), f"{folder} fails the audit", folder)
            except AuditFailed:
                raise
            except AuditError as error:
                _log.warning("%s was not audited: %s", folder, error)

        self._closing(audit_save)

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._close()
        Place(self._path, args).clear()

    def _close(self) -> None:
        if self._watch is not None:
            self._watch.close()
        self._watch = None

    def _closing(self, task: Callable[[], None]) -> None:
        """Trainer does not say that training has ended when it ends with an exception."""
        try:
            _on_first_rank(task)
        except AuditError:
            self._close()
            raise

    def _audit(self, path: Path) -> Report:
        try:
            # On the CPU, since training holds the GPU's memory.
            return check(path, device="cpu", **self._options)
        except AuditError as error:
            if (report := error.report) is None:
                raise
            # A file that cannot be read, or a required rule with no input, is no reason to stop a run.
            self._log_once(str(error).replace(str(path), ""), f"The audit is incomplete: {error}")
            failing = {"error", report.json.get("fail_on")}
            return dataclasses.replace(report, passed=all(it.severity not in failing for it in report.findings))

    def _log_once(self, key: str, message: str) -> None:
        if key not in self._logged:
            self._logged.add(key)
            _log.warning("%s", message)

    def _gate(self, path: Path, what: str, write: Callable[[Path], None]) -> None:
        """Audits what `write` makes, and keeps that at `path` only if it fails."""
        scratch = Scratch(path)
        try:
            write(trial := scratch.place("trial"))
            report = self._audit(trial)
        except OSError as error:
            _log.warning("%s is not audited, as it cannot be written beside %s: %s", what.capitalize(), path, error)
            return
        finally:
            scratch.remove()
        failure = f"training was stopped at its start, because {what} fails the audit"
        if not report.passed:
            try:
                write(path)
            except OSError as error:
                raise AuditFailed(
                    f"{failure}.\n\n{report}\n\nIt could not be kept in {path}: {error}", report
                ) from error
            report = self._audit(path)
        self._judge(report, failure, path)

    def _judge(self, report: Report, failure: str, path: Path) -> None:
        if not report.passed:
            findings = "\n".join(str(it) for it in report.findings if it.severity != "note")
            command = shlex.join(["audit", str(path)])
            raise AuditFailed(
                f"{failure}.\n\n{findings or report}\n\nFor the whole report, run: {command}", report, path
            )
        for finding in report.findings:
            if finding.severity != "note":
                self._log_once(finding.rule, str(finding))


def _on_first_rank(task: Callable[[], None]) -> None:
    """Runs `task` once all ranks have come this far, and raises what it raises on every one of them."""
    rank, size = ranks()
    if size == 1 or not torch.distributed.is_initialized():
        task()
        return
    torch.distributed.barrier()
    outcome: list[Exception | None] = [None]
    if rank == 0:
        try:
            task()
        except Exception as error:
            outcome = [error]
    torch.distributed.broadcast_object_list(outcome, src=0)
    if outcome[0] is not None:
        raise outcome[0]
