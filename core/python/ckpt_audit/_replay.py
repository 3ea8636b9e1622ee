"""`replay`: judges a step that is given as a function. `load_batch`: the batch of a captured step, to give it."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from . import _recipe, _safetensors
from ._again.bench import Bench, Cast
from ._again.inquiry import Findings, Inquiry
from ._again.program import batch_of
from ._check import Auditor, StrPath, assignments
from ._follow.observer import OBSERVERS, UNDER_WAY, Observer, Seen
from ._follow.recorder import RECORDER
from ._follow.tape import Entry, Pass, Slot, random_state
from ._follow.wrappers import muted
from ._ranks.team import Team
from ._ranks.whole import Whole
from ._record import Record
from ._report import AuditError, Report
from ._subject import Optimizers, Subject


def replay(
    model: nn.Module,
    optimizer: Optimizers,
    step: Callable[[], Tensor],
    fix: Mapping[str, object] | str | Sequence[str] | None = None,
) -> Report:
    """Takes one step from the loss that `step()` returns, and leaves the model and the optimizer as they were.

    The report is that of `audit replay`. It has passed if the step is finite or, with a `fix` such as
    `{"dtype": "bfloat16"}`, if that is confirmed. With none, a step that breaks is searched for one.
    """
    if optimizer is None or not callable(step):
        raise TypeError("replay() needs the optimizer, and a function that takes nothing and returns the loss")
    subject = Subject(model, optimizer)
    words = assignments(fix) if isinstance(fix, Mapping) else fix.split() if isinstance(fix, str) else list(fix or ())
    if not subject.is_sharded:
        return _replay(subject, step, words)
    team = Team("replay").those_here()
    if not team.is_complete or not (whole := Whole(subject, team)).fits(for_passes=True):
        raise AuditError("a sharded model is gathered for replay(), so every rank has to call it, and it has to fit")
    with whole.gathered(for_passes=True) as plain:
        whole.gather_state(plain, keeps=True)
        return _replay(plain, step, words)


def load_batch(path: StrPath, device: torch.device | str = "cpu") -> list[dict[str, Tensor]]:
    """For each outermost call of a captured step, its tensors by the names of its arguments.

    Those that only the code after a call took, such as the labels of a loss, are `other.0`, `other.1` and so on.
    """
    file = Path(path).expanduser() / "batch.safetensors"
    if not file.is_file():
        raise AuditError(f"{path} has no {file.name}; give the folder of a captured step, or of one of its ranks")
    calls: dict[int, dict[str, Tensor]] = {}
    for name, tensor in _safetensors.read(file):
        at, _, argument = name.partition("/")
        calls.setdefault(int(at), {})[argument] = tensor.to(device)
    return [calls[at] for at in sorted(calls)]


def _replay(subject: Subject, step: Callable[[], Tensor], fix: list[str]) -> Report:
    seen, function = Seen(), _as_pass(step, subject)
    taped = _follow_once(subject, step, function, seen)
    findings = Findings()
    with muted(), tempfile.TemporaryDirectory() as folder:
        inquiry = Inquiry(subject, seen, [function], findings, with_rows=taped)
        inquiry.find_line()
        inquiry.find_rows()
        inquiry.try_fixes(fix)
        if len(findings.facts.get("trials", ())) < (2 if fix else 1):
            raise AuditError(f"the step could not be replayed: {'; '.join(findings.left_out)}")
        path = Path(folder, "step")
        record = Record(subject, path)
        record.outcome, record.non_finite_after, record.has_gradients = "stopped", findings.non_finite_after, False
        record.publish(seen, batch_of(taped), findings.trace, is_lasting=False, **findings.to_json())
        options = ["--device=cpu", *(f"--fix={word}" for word in fix)]
        return Auditor().report(["replay", *options, "--not-kept", folder], [path])


def _as_pass(step: Callable[[], Tensor], subject: Subject) -> Pass:
    devices = {torch.device("cpu"), *(it.device for it in subject.model.parameters() if not it.is_meta)}
    entry = Entry(step, random_states={device: random_state(device) for device in devices})
    entry.autocasts = {
        it.type: torch.get_autocast_dtype(it.type) for it in devices if torch.is_autocast_enabled(it.type)
    }
    return Pass([entry], [(Slot(entry, ""), None)])


def _follow_once(subject: Subject, step: Callable[[], Tensor], function: Pass, seen: Seen) -> list[Pass]:
    """Shows the step's batch and its autocast. What it raises is the caller's own to see."""
    observer, others = Observer(Subject(subject.model, None)), list(OBSERVERS)
    bench = Bench(Cast(subject, [function]), _recipe.observe(subject, seen), {})
    OBSERVERS.clear()
    observer.start_observing()
    try:
        with RECORDER.suspended(), bench.set_up(is_for_update=False), torch.enable_grad(), RECORDER.afresh():
            UNDER_WAY.autocasts.clear()
            loss: Any = step()
            with RECORDER.suspended():
                if observer.seen.backward_passes or not isinstance(loss, Tensor) or loss.numel() != 1:
                    raise TypeError("step() must return the loss, as a tensor of one value, and not call backward()")
                if not loss.requires_grad:
                    raise TypeError("the loss that step() returns has no gradient; do not detach it")
                taped = RECORDER.tape.backward_from([loss], [None])
                seen.add(function, [loss.detach()])
                seen.autocasts = {*UNDER_WAY.autocasts, *function.entries[0].autocasts.values()}
                return [bench.in_live_terms(taped)]
    finally:
        OBSERVERS.update(others)
        observer.stop_observing()
