"""`watch`: follows a whole run, and keeps the step that goes wrong."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ._check import Auditor, StrPath
from ._credentials import describe
from ._follow.observer import OBSERVERS, UNDER_WAY, Observer
from ._follow.recorder import RECORDER
from ._follow.tape import Pass
from ._health import Probe, are_finite
from ._keeper import Incident, Keeper
from ._ranks.team import Team
from ._record import Record
from ._report import AuditError, AuditFailed
from ._scratch import Scratch
from ._subject import Optimizers, Subject, own_folder
from ._tensors import all_finite, count_non_finite, is_plain, local
from ._verdict import summary

OnFault = Literal["stop", "skip", "warn"]
_log = logging.getLogger("ckpt_audit")
# A row with no label does no harm. So many steps in a row with nothing to learn from are no accident.
_MOST_EMPTY_STEPS = 16
_ALONE = Team()
_NO_LABELS = "label-mask/no-supervised-tokens"


def watch(model: nn.Module, optimizer: Optimizers, path: StrPath, on_fault: OnFault = "stop") -> Watch:
    """From now on, writes the first step that goes wrong to the folder `path`, with its cause and a proven fix.

    A step goes wrong when its gradients are not finite, or when its update ruins the weights. `on_fault` then raises
    `AuditFailed` (`stop`), leaves the update out (`skip`) or only logs (`warn`). A healthy run writes nothing.
    """
    if optimizer is None:
        raise TypeError("watch() needs the optimizer; for forward passes alone, use capture(model, None, path)")
    return Watch(Subject(model, optimizer), own_folder(path), on_fault)


def require_on_fault(on_fault: str) -> None:
    if on_fault not in get_args(OnFault):
        raise ValueError(f"on_fault must be stop, skip or warn, not {on_fault!r}")


class Watch(Observer):
    """What `watch` returns. It need not be kept, and ends with `close` or with a `with` block."""

    path: Path
    """The folder that this process would write."""

    def __init__(
        self,
        subject: Subject,
        path: Path,
        on_fault: OnFault = "stop",
        keeper: Keeper | None = None,
        first_step: int = 0,
        gate: Literal["batch", "all"] | None = None,
    ) -> None:
        require_on_fault(on_fault)
        super().__init__(subject)
        self.path, self.on_fault = path, on_fault
        self.faults = self.harmless = 0
        self.has_kept = False
        self._keeper = keeper or Keeper(subject, Auditor())
        self._first_step, self._gate = first_step, gate
        self._team = Team("watch")
        self._copy: Record | None = None
        self._proven: set[int] = set()
        self._born_bad: set[int] = set()
        self._unread: tuple[Probe, dict[str, Any]] | None = None
        self._will_update = self._is_explained = self._is_cleared = False
        self._empty_steps = self._gate_tries = 0
        self._statistics = [(it, it.clone()) for it in _running_statistics(subject) if on_fault == "skip"]
        # A notebook's cell is often run twice.
        for other in list(OBSERVERS):
            if isinstance(other, Watch) and set(other.subject.optimizers) & set(subject.optimizers):
                other._close()
        self.start_observing()

    def close(self) -> None:
        """Stops watching, and takes every hook off. On a GPU, it is now that the last update is checked."""
        try:
            self.check_last_update()
        finally:
            self._close()

    def __enter__(self) -> Watch:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is not None:
            self._unread = None
            self.on_error(error)
        self.close()

    @property
    def _readers(self) -> Team:
        """The ranks that read each step's health together. That takes a collective, which all have to be sure to join."""
        return self._team if self.subject.is_in_lockstep() else _ALONE

    def check_last_update(self) -> None:
        unread, self._unread = self._unread, None
        if unread is not None and not are_finite([unread[0]], self._readers)[0]:
            self._on_ruined(unread[1])

    def before_update(self, optimizer: Optimizer, may_skip: bool) -> bool:
        self._will_update = True
        if self.faults and self.on_fault == "warn":
            return True
        seen, unread, self._unread = self.seen, self._unread, None
        if seen.stepped and seen.scaler is None and self._is_cleared:
            # All of them were read before the first optimizer took its turn.
            self._unread = unread
            return self._prepare(optimizer)
        # A scaler judges each optimizer's gradients apart.
        gradients = self.subject.gradients(optimizer if seen.scaler is not None else None)
        # Clipping has read every gradient already, and a finite norm clears them all.
        norm = [seen.grad_norm] if seen.grad_norm is not None and seen.norm_covers(gradients) else None
        probes = [Probe.of(list(seen.losses)), Probe.of(gradients, norm), unread[0] if unread else Probe.of([])]
        has_loss, has_gradients, has_weights = are_finite(probes, self._readers)
        self._is_cleared = has_gradients and bool(seen.passes)
        if unread is not None and not has_weights:
            self._on_ruined(unread[1])
            return True
        if not has_gradients and may_skip:
            self._will_update = False
            self._on_scaler_skip(optimizer, has_loss)
            return True
        if not has_gradients:
            what = "gradients are" if has_loss else "loss is"
            fate = "" if self.on_fault == "warn" else ", and it was stopped before it changed the weights"
            self._on_fault(self._incident(optimizer, f"its {what} not finite{fate}"))
            self._will_update = self.on_fault == "warn"
            for other in self.subject.optimizers if not self._will_update else []:
                other.zero_grad() if other is not optimizer else None
            return self._will_update
        self._empty_steps = 0 if has_loss else self._empty_steps
        if not has_loss and not self._is_harmless(optimizer, gradients):
            self._will_update = self.on_fault == "warn"
            return self._will_update
        self._pass_gate(optimizer)
        return self._prepare(optimizer)

    def after_update(self, optimizer: Optimizer) -> None:
        if self._will_update and not (self.faults and self.on_fault == "warn"):
            weights = [it for it in self.subject.weights_of(optimizer) if id(it) not in self._born_bad]
            probe, numbers = Probe.of(weights), self._numbers(optimizer)
            if (earlier := self._unread) is not None:
                probe = Probe(earlier[0].flags + probe.flags, lambda: earlier[0].tensors() + weights)
            self._unread = probe, numbers
            if self._copy is not None:
                self._check_with_copy(optimizer, self._copy)
            elif probe.is_free_to_read:
                self.check_last_update()
        if self._statistics:
            live, kept = map(list, zip(*self._statistics, strict=True))
            torch._foreach_copy_(*((kept, live) if self._will_update else (live, kept)))

    def after_skip(self, optimizer: Optimizer) -> None:
        if not (self.faults and self.on_fault == "warn"):
            self._on_scaler_skip(optimizer, are_finite([Probe.of(list(self.seen.losses))], self._readers)[0])
        self._will_update = False
        self.after_update(optimizer)

    def on_error(self, error: BaseException | None) -> None:
        is_ours = isinstance(error, AuditError) or not isinstance(error, (Exception, type(None)))
        # A trainer may try again with a smaller batch.
        if is_ours or self._is_explained or self not in OBSERVERS or "out of memory" in str(error):
            return
        failure, tape = RECORDER.failure, RECORDER.tape
        last = Pass.ending_in([failure[0]]) if failure else tape.loose_end()
        passes = [last] if last and not last.roots else [*self.seen.passes, *filter(None, [last])]
        raised = describe(error) if error is not None else failure[1] if failure else None
        has_bad_loss = raised is None and last is not None and not all_finite(it.value for it, _ in last.roots)
        if not passes or raised is None and not has_bad_loss:
            return
        self._is_explained = True
        numbers = self._numbers(next(iter(self.subject.optimizers), None), is_under_way=True)
        what = "ended the run" if raised is None else "raised"
        facts = numbers | {"exception": raised or "nothing: the loop ended at its loss"}
        incident = Incident(f"{_named(numbers)} {what}", facts, passes, "not-called")
        with contextlib.suppress(Exception):
            if "device-side assert" in str(raised):
                kept: AuditFailed | None = self._keeper.keep_batch_alone(incident, self.path)
            else:
                is_from_step = failure is not None
                kept = self._keeper.keep(
                    incident, self.seen, Team(), self.path, lambda it: is_from_step or "origin" in it.facts
                )
            if kept is not None:
                self._tell_of_error(kept)

    def _tell_of_error(self, kept: AuditFailed) -> None:
        _log.warning("%s", kept)

    def _tell_of_fault(self, kept: AuditFailed, must_stop: bool) -> None:
        if must_stop:
            self._close()
            raise kept
        _log.warning("%s\nTraining goes on, since on_fault is %s.", kept, self.on_fault)

    @contextlib.contextmanager
    def _passing_place(self, name: str) -> Iterator[Path]:
        """For a step that is audited and not kept."""
        scratch = Scratch(self.path)
        try:
            yield scratch.place(name)
        finally:
            scratch.remove()

    def _close(self) -> None:
        self.stop_observing()
        if self._copy is not None:
            self._copy.draft.discard()
        self._copy = self._unread = None

    def _prepare(self, optimizer: Optimizer) -> bool:
        """The first update is the one that a wrong dtype or eps ruins, and the only one that is worth a copy."""
        if id(optimizer) not in self._proven:
            weights = self.subject.weights_of(optimizer)
            if not all_finite(weights):
                self._born_bad.update(id(it) for it in weights if not all_finite([it]))
            if self.subject.engine is None and self.on_fault != "warn":
                self._copy = Record(self.subject, self.path)
                try:
                    self._copy.keep_before_update(with_gradients=False)
                except OSError as error:
                    self._copy.draft.discard()
                    self._copy.outcome = "not-called"
                    _log.warning("The first update cannot be undone, as no copy fits beside %s: %s", self.path, error)
            else:
                self._proven.add(id(optimizer))
        return True

    def _check_with_copy(self, optimizer: Optimizer, record: Record) -> None:
        unread, self._copy, self._unread = self._unread, None, None
        is_sound = unread is None or are_finite([unread[0]], self._readers)[0]
        if is_sound or not all(self._readers.exchange(record.outcome == "stopped").values()):
            record.draft.discard()
            self._proven.add(id(optimizer))
            if not is_sound:
                self._on_ruined(self._numbers(optimizer))
            return
        # On a full disk the sample of the new weights is lost, and the verdict is not.
        with contextlib.suppress(OSError):
            record.keep_after_update()
        record.undo_update()
        self._will_update = False
        incident = self._incident(optimizer, "its update made weights NaN or infinite, and was undone")
        incident.record, incident.outcome = record, "applied"
        self._on_fault(incident)
        record.draft.discard()

    def _on_ruined(self, numbers: dict[str, Any]) -> None:
        named = ((name, local(it)) for name, it in self.subject.trainable().items())
        ruined = count_non_finite((name, it) for name, it in named if id(it) not in self._born_bad)
        said = f"{_named(numbers)} went wrong: its update made weights NaN or infinite, and they cannot be put back"
        self._on_fault(Incident(said, numbers | {"ruined": ruined}, outcome="not-called"), is_beyond_help=True)

    def _on_scaler_skip(self, optimizer: Optimizer, has_loss: bool) -> None:
        scale = self.seen.loss_scale
        if not has_loss or scale is not None and self._is_lowest(scale):
            why = "its gradients are not finite even with no loss scale" if has_loss else "its loss is not finite"
            incident = self._incident(optimizer, f"{why}; the weights are as they were")
            incident.outcome = "skipped"
            self._on_fault(incident)

    def _is_lowest(self, scale: Tensor) -> bool:
        engine = self.subject.engine
        lowest = getattr(getattr(engine.optimizer, "loss_scaler", None), "min_scale", 1) if engine is not None else 1
        return bool(scale.item() <= lowest)

    def _is_harmless(self, optimizer: Optimizer, gradients: list[Tensor]) -> bool:
        """For a loss that is not finite beside gradients that are. If it is a fault, it has been dealt with."""
        is_learning = any(local(it).any() for it in gradients if not it.is_sparse)
        is_learning = bool(self._readers.any(torch.tensor([is_learning], device="cpu")))
        self._empty_steps = 0 if is_learning else self._empty_steps + 1
        incident = self._incident(optimizer, "its loss is not finite")
        if self._empty_steps == _MOST_EMPTY_STEPS:
            incident.said += f", and for {_MOST_EMPTY_STEPS} steps every gradient has been 0"
        elif self.harmless:
            self.harmless += 1
            return True
        with self._passing_place("harmless-step") as place:
            incident.if_harmless = None if self.harmless else place
            self._on_fault(incident, team=self._readers)
        self.harmless += incident.is_harmless
        return incident.is_harmless

    def _pass_gate(self, optimizer: Optimizer) -> None:
        if self._gate is None:
            return
        team = self._team if self._team.is_complete else Team()
        self._gate_tries += 1
        with self._passing_place("first-step") as place:
            failing = self._keeper.gate(self.seen, team, place, self._gate == "batch", **self._numbers(optimizer))
        # One batch with no label says nothing of the next.
        if failing == [_NO_LABELS] and self._gate_tries < _MOST_EMPTY_STEPS and not self._is_last(optimizer):
            return
        what, self._gate = "the first batch" if self._gate == "batch" else "its first step", None
        if failing:
            incident = self._incident(optimizer, "")
            incident.said = f"{what} fails the audit"
            if self.on_fault == "stop":
                incident.said = f"training was stopped at its start, because {incident.said}"
            incident.facts["is_gate"] = True
            self._on_fault(incident, is_counted=False)

    def _is_last(self, optimizer: Optimizer) -> bool:
        steps = getattr(getattr(UNDER_WAY.trainer(), "state", None), "max_steps", None)
        return steps is not None and self._numbers(optimizer).get("logged_step") == steps

    def _on_fault(
        self, incident: Incident, team: Team | None = None, is_beyond_help: bool = False, is_counted: bool = True
    ) -> None:
        must_stop = self.on_fault == "stop" or is_beyond_help and self.on_fault == "skip"
        if self.faults and not must_stop and incident.if_harmless is None:
            self.faults += is_counted
            _log.warning("%s.", incident.said)
            return
        kept = self._keeper.keep(incident, self.seen, (team or self._team).those_here(), self.path)
        if incident.is_harmless:
            said = f"{_named(incident.facts)} has a loss that is not finite. Its gradients are, so training goes on"
            _log.warning("%s, as it will after any more like it.\n%s", said, summary(kept and kept.report))
        elif kept is not None:
            self.faults += is_counted
            self._is_explained, self.has_kept = is_counted, True
            self._tell_of_fault(kept, must_stop)

    def _incident(self, optimizer: Optimizer, why: str) -> Incident:
        numbers = self._numbers(optimizer)
        passes = list(self.seen.passes) or list(filter(None, [RECORDER.tape.loose_end()]))
        return Incident(f"{_named(numbers)} went wrong: {why}", numbers, passes)

    def _numbers(self, optimizer: Optimizer | None, is_under_way: bool = False) -> dict[str, Any]:
        """The step from 0, and as the trainer's own log numbers it."""
        numbers = {"step_number": self._first_step + self.calls.get(id(optimizer), 0) - (not is_under_way)}
        trainer = UNDER_WAY.trainer()
        if hasattr(trainer, "lightning_module"):
            return {"step_number": trainer.global_step, "logged_step": trainer.global_step}
        if trainer is not None:
            self.subject.known["framework"] = "transformers"
            _note_mixed_precision(self.seen.autocasts, self.subject.model)
            return {"step_number": trainer.state.global_step, "logged_step": trainer.state.global_step + 1}
        return numbers


def _named(numbers: dict[str, Any]) -> str:
    return f"step {numbers.get('logged_step', numbers['step_number'])}"


def _running_statistics(subject: Subject) -> list[Tensor]:
    """A forward pass that is NaN spoils these, though no update follows."""
    buffers = subject.buffers().items()
    return [it for name, it in buffers if name.endswith(("running_mean", "running_var")) and is_plain(it)]


def _note_mixed_precision(autocasts: set[torch.dtype], model: nn.Module) -> None:
    """In a compiled model, accelerate's autocast is part of the graph and is never entered."""
    if "_original_forward" in vars(model) and not autocasts:
        chosen = sys.modules["accelerate.state"].AcceleratorState._shared_state.get("_mixed_precision")
        autocasts.update({"fp16": [torch.float16], "bf16": [torch.bfloat16]}.get(chosen, []))
