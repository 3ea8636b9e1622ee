"""Writes the steps that a watch stops at, has them audited, and gives every rank the same verdict."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ._again.inquiry import Findings, inquire
from ._again.program import batch_of
from ._check import Auditor
from ._credentials import describe
from ._follow.observer import Seen
from ._follow.recorder import RECORDER
from ._follow.tape import Pass
from ._follow.wrappers import muted
from ._numbering import name_of
from ._ranks.team import Team
from ._ranks.whole import Whole
from ._record import Outcome, Record
from ._report import AuditError, AuditFailed, Report, parse_report
from ._subject import Subject
from ._tensors import all_finite
from ._verdict import audit, failing, summary, where_kept

_log = logging.getLogger("ckpt_audit")


@dataclass
class Incident:
    said: str
    facts: dict[str, Any]
    passes: Sequence[Pass] = ()
    """With none, nothing is run again."""
    outcome: Outcome = "stopped"
    record: Record | None = None
    """What was kept from before the update."""
    if_harmless: Path | None = None
    """Where it goes if its gradients are sound, and its loss turns out only to lack labels."""
    is_harmless: bool = False

    @staticmethod
    def of_error(error: BaseException | None, seen: Seen, numbers: dict[str, Any]) -> Incident | None:
        """With no `error`, for a script that caught it or that stopped by itself. `None` if no step was under way."""
        failure = RECORDER.failure
        last = RECORDER.last_pass()
        passes = [last] if last and not last.roots else [*seen.passes, *filter(None, [last])]
        raised = describe(error) if error is not None else failure and failure[1]
        if not passes or not raised and (last is None or all_finite(it.value for it, _ in last.roots)):
            return None
        said = f"{name_of(numbers) if numbers else 'the model'} {'raised' if raised else 'ended the run'}"
        return Incident(said, numbers | {"exception": raised or "SystemExit"}, passes, "not-called")

    @property
    def has_raised(self) -> bool:
        return "exception" in self.facts


class Keeper:
    def __init__(self, subject: Subject, auditor: Auditor) -> None:
        self.subject, self.auditor = subject, auditor
        self._logged: set[str] = set()
        self._unkept: Report | None = None
        """What is known of a step that there may be no room to keep."""

    def keep(
        self, incident: Incident, seen: Seen, path: Path, team: Team, is_worth: Callable[[Findings], bool] = bool
    ) -> AuditFailed | None:
        """Every member of the team calls it. `None` if what was found out is not worth keeping."""
        written: list[Any] = []

        def publish(subject: Subject, findings: Findings) -> None:
            nonlocal path
            if "is_harmless" in findings.facts and incident.if_harmless is not None:
                incident.is_harmless, path = True, incident.if_harmless
            is_brief = incident.is_harmless or findings.leader != team.rank and not incident.facts.get("ruined")
            record = incident.record
            if record is None or is_brief or subject is not self.subject:
                record = Record(subject, path)
                record.outcome, record.non_finite_after = incident.outcome, findings.non_finite_after
            if incident.is_harmless and findings.leader != team.rank:
                written.append("another rank has it")
            elif is_worth(findings):
                facts = incident.facts | findings.to_json() | {"is_rerun": True}
                # The label rules would take a lone row with no label for the whole of the data.
                options = {"is_brief": is_brief, "has_rows": not incident.is_harmless}
                parts = seen, batch_of(incident.passes), findings.trace
                written.append(_trying(record.publish, *parts, **options, **facts))
                if written[0] is not None:
                    self._audit_elsewhere(subject, *parts, **options, **facts)

        findings = Findings(leader=team.members[0])
        if incident.passes or incident.outcome != "not-called":
            options = {"has_raised": incident.has_raised, "has_sound_gradients": incident.if_harmless is not None}
            findings = inquire(self.subject, seen, incident.passes, team, publish, **options)
        else:
            with self._gathered(team, is_wanted="ruined" not in incident.facts) as subject:
                publish(subject, findings)
        if incident.record is not None:
            incident.record.draft.discard()
        if not written:
            return None
        own = self._verdict(incident.said, path, written[0], "trials" in findings.facts)
        return _failure(team.exchange(own).get(findings.leader, own))

    def _audit_elsewhere(self, subject: Subject, *args: Any, **facts: Any) -> None:
        """Without its weights, it may fit where temporary files go."""
        with contextlib.suppress(OSError, AuditError), tempfile.TemporaryDirectory() as folder:
            facts["is_brief"] = True
            Record(subject, Path(folder, "step")).publish(*args, **facts)
            self._unkept = self._unkept or audit(self.auditor, Path(folder, "step"), "trials" in facts)[0]

    def keep_error(self, incident: Incident, seen: Seen, path: Path, is_wanted: bool) -> AuditFailed | None:
        """Unless it `is_wanted` anyway, only if the step raised it or a NaN is behind it."""
        if "device-side assert" not in incident.facts["exception"]:
            is_wanted |= RECORDER.failure is not None
            return self.keep(incident, seen, path, Team(), lambda it: is_wanted or "origin" in it.facts)
        batch = batch_of(incident.passes, is_device_lost=True)
        problem = _trying(Record(self.subject, path).publish, Seen(), batch, is_brief=True, **incident.facts)
        return _failure(self._verdict(incident.said, path, problem, has_trials=False))

    def gate(self, seen: Seen, team: Team, path: Path, is_brief: bool, **facts: Any) -> list[str]:
        """Audits the model as it is, from the first rank. Gives the rules that fail, and logs other warnings once."""
        # A bad loss is for the watch to explain.
        seen = dataclasses.replace(seen, losses=deque(), scaler=None if is_brief else seen.scaler)

        def check(subject: Subject) -> list[str]:
            options = {"is_brief": is_brief, "is_lasting": False, "is_gate": True}
            record, batch = Record(subject, path), batch_of(seen.passes)
            problem = _trying(record.publish, seen, batch, **options, **facts)
            if problem is not None:
                _log.warning("The start of training is not audited, as it cannot be written to %s: %s", path, problem)
                return []
            report = self.audit(path)
            self._unkept = None if report.passed else report
            self.log_warnings(report) if report.passed else None
            return failing(report)

        with self._gathered(team, is_wanted=not is_brief) as subject:
            return list(team.by_first(lambda: check(subject)) or [])

    @contextlib.contextmanager
    def _gathered(self, team: Team, is_wanted: bool) -> Iterator[Subject]:
        """The first rank gets the whole of a sharded model, if its host has room."""
        whole = Whole(self.subject, team) if is_wanted and self.subject.is_sharded and team.is_complete else None
        with muted(), contextlib.ExitStack() as stack:
            yield stack.enter_context(whole.gathered(False)) if whole and whole.fits(False) else self.subject

    def audit(self, path: Path) -> Report:
        report, incomplete = audit(self.auditor, path)
        if incomplete is not None:
            self._log_once(incomplete.replace(str(path), ""), f"The audit is incomplete: {incomplete}")
        return report

    def log_warnings(self, report: Report) -> None:
        for finding in report.findings:
            if finding.severity != "note":
                self._log_once(finding.rule, str(finding))

    def _log_once(self, key: str, message: str) -> None:
        if key not in self._logged:
            self._logged.add(key)
            _log.warning("%s", message)

    def _verdict(self, said: str, path: Path, problem: str | None, has_trials: bool) -> dict[str, Any]:
        if problem is not None:
            parts = [f"{said}. It could not be written to {path}: {problem}", summary(self._unkept)]
            return {"message": "\n\n".join(filter(None, parts)), "report": self._unkept and self._unkept.json}
        report = None
        with contextlib.suppress(AuditError):
            report = audit(self.auditor, path, has_trials)[0]
        message = "\n\n".join(filter(None, [f"{said}.", summary(report), where_kept(path, report)]))
        return {"message": message, "report": report and report.json, "path": str(path)}


def _trying(write: Callable[..., None], *args: Any, **kwargs: Any) -> str | None:
    try:
        write(*args, **kwargs)
    except (OSError, AuditError) as error:
        return str(error)
    return None


def _failure(verdict: dict[str, Any]) -> AuditFailed:
    report = parse_report(verdict["report"], passed=False) if verdict.get("report") else None
    return AuditFailed(verdict["message"], report, Path(verdict["path"]) if "path" in verdict else None)
