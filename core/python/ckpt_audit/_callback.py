"""`AuditCallback`: the gate, the watch and the audit of each save, for a transformers `Trainer`."""

from __future__ import annotations

import logging
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from ._follow.observer import Seen
from ._keeper import Incident, Keeper
from ._options import CallbackOptions
from ._place import Place
from ._ranks.team import Team
from ._report import AuditError, AuditFailed
from ._scratch import Scratch
from ._subject import Subject, own_folder, ranks
from ._verdict import summary
from ._watch import Watch

_log = logging.getLogger("ckpt_audit")


class AuditCallback(CallbackOptions, TrainerCallback):
    """Audits the model before training and the first batch before its update, watches the run, and audits each save.

    What fails raises `AuditFailed`, and other warnings are logged once. `path` is where a bad start or step is kept,
    by default `_captured-step` in the output folder, which `push_to_hub` does not upload. `on_fault` is that of
    `watch`, and the other options are those of `check`.
    """

    _keeper: Keeper | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._close()
        subject = Subject(given["model"], given["optimizer"])
        subject.known["framework"] = "transformers"
        place = Place(self._path, args)
        _on_first_rank(place.prepare)
        path = own_folder(place.path)
        self._keeper = Keeper(subject, self._auditor)
        self._gate_model(self._keeper, path, args)
        self._watch = Watch(subject, path, self._on_fault, self._keeper, gate="batch")

    def on_save(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        folder, keeper = Path(args.output_dir) / f"checkpoint-{state.global_step}", self._keeper
        if keeper is None:
            return

        def audit_save() -> None:
            try:
                report = keeper.audit(folder)
            except AuditError as error:
                _log.warning("%s was not audited: %s", folder, error)
                return
            if report.passed:
                keeper.log_warnings(report)
                return
            advice = f"For the whole report, run: {shlex.join(['audit', str(folder)])}"
            self._fail(AuditFailed(f"{folder} fails the audit.\n\n{summary(report)}\n\n{advice}", report, folder))

        try:
            if self._watch is not None:
                self._watch.check_last_update()
            _on_first_rank(audit_save)
        except AuditError:
            # Trainer does not say that training has ended when it ends with an exception.
            self._close()
            raise

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        watch = self._watch
        self._close()
        if watch is None or not watch.has_kept:
            Place(self._path, args).clear()

    def _close(self) -> None:
        watch, self._watch, self._keeper = self._watch, None, None
        if watch is not None:
            watch.close()

    def _gate_model(self, keeper: Keeper, path: Path, args: Any) -> None:
        # Under DeepSpeed these flags choose the weights' dtype, which shows.
        is_mixed = keeper.subject.engine is None
        planned = {
            "autocast": "float16" if args.fp16 and is_mixed else "bfloat16" if args.bf16 and is_mixed else "none",
            "loss_scale": "dynamic" if args.fp16 else "none",
            "max_grad_norm": args.max_grad_norm or None,
            "batch_size": args.per_device_train_batch_size,
            "grad_accum": args.gradient_accumulation_steps,
        }
        team, scratch = Team("start").those_here(), Scratch(path)
        try:
            failing = keeper.gate(Seen(), team, scratch.place("trial"), is_brief=False, recipe=planned)
        finally:
            scratch.remove()
        if failing:
            lead = "training was stopped at its start, because " * (self._on_fault == "stop")
            incident = Incident(f"{lead}the model fails the audit", {"recipe": planned}, outcome="not-called")
            self._fail(keeper.keep(incident, Seen(), path, team))

    def _fail(self, failure: AuditFailed | None) -> None:
        if failure is not None and self._on_fault == "stop":
            raise failure
        _log.warning("%s\nTraining goes on, since on_fault is %s.", failure, self._on_fault)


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
