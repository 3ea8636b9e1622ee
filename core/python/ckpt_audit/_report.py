"""The JSON report of `audit`, as types."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Finding:
    """One cause, however many tensors it touches."""

    rule: str
    severity: Severity
    message: str
    fix: str = ""
    file: str = ""
    checkpoint: str = ""
    tensors: list[str] = field(default_factory=list)
    evidence: dict[str, Any] = field(default_factory=dict)
    change: dict[str, Any] = field(default_factory=dict)
    """Settings that would cure it, together."""

    def __str__(self) -> str:
        lines = [f"{self.severity}  {self.rule}  {self.file}", self.message]
        lines += [f"fix: {self.fix}"] if self.fix else []
        return "\n    ".join(map(printable, lines))


@dataclass(frozen=True)
class Skipped:
    """A rule that applies and could not be checked."""

    rule: str
    reason: str


@dataclass(frozen=True)
class Report:
    """What `audit` found."""

    passed: bool
    """Whether the command's exit code was 0."""
    findings: list[Finding]
    """Worst first, and causes before symptoms."""
    skipped: list[Skipped]
    json: dict[str, Any] = field(repr=False)
    """The whole report, with the fields that have no attribute here."""

    def raise_if_failed(self) -> None:
        """Raises `AuditFailed` unless the audit passed."""
        if not self.passed:
            raise AuditFailed(f"the audit failed\n\n{self}", self)

    def __str__(self) -> str:
        lines = [str(finding) for finding in self.findings] or ["No findings."]
        return "\n".join(lines + [printable(f"Not checked: {it.rule} ({it.reason})") for it in self.skipped])


class AuditError(RuntimeError):
    """The job could not be done. `report` holds what was found before that, if anything."""

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report


class AuditFailed(AuditError):
    """Something is wrong with the training. `path` is the captured step or the checkpoint that shows it."""

    def __init__(self, message: str, report: Report | None = None, path: Path | None = None) -> None:
        super().__init__(message, report)
        self.path = path


def parse_report(document: dict[str, Any], passed: bool) -> Report:
    def known(kind: type[Finding] | type[Skipped], entry: Mapping[str, Any]) -> dict[str, Any]:
        return {it.name: entry[it.name] for it in fields(kind) if it.name in entry}

    findings = [Finding(**known(Finding, entry)) for entry in document["findings"]]
    return Report(passed, findings, [Skipped(**known(Skipped, entry)) for entry in document["skipped"]], document)


def printable(text: str) -> str:
    """The text with its control characters spelled out, since names in a file reach terminals."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
