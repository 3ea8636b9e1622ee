"""Runs the `audit` binary, which holds every rule."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any, Literal

from ._report import AuditError, Report, parse_report

StrPath = str | os.PathLike[str]
FailOn = Literal["error", "warning"]
DISTRIBUTION = "ckpt-audit"


def check(
    *paths: StrPath,
    data: StrPath | None = None,
    log: StrPath | None = None,
    config: StrPath | Iterable[StrPath] = (),
    base: StrPath | None = None,
    settings: Mapping[str, object] | None = None,
    fail_on: FailOn | None = None,
    policy: StrPath | Literal[False] | None = None,
    require: str | Iterable[str] = (),
    plugins: StrPath | Iterable[StrPath] = (),
    plugin_timeout: float | None = None,
    device: str | None = None,
    latest: bool = False,
) -> Report:
    """Audits checkpoints or captured steps, as `audit PATH...` does.

    Each option is the command's flag of the same name. `settings` is `--set`, `policy=False` is `--no-policy`, and
    each of `plugins` is a library, a Python file or a folder of them. Findings are returned, not raised; `AuditError`
    means that the job could not be done.
    """
    config = several(config)
    if not paths and not config and log is None:
        raise TypeError("check() needs a checkpoint file or folder, a config that names one, or a log")
    flags = [("data", data), ("log", log), ("base", base), ("device", None if device is None else str(device))]
    flags += [("plugin-timeout", None if plugin_timeout is None else str(plugin_timeout))]
    flags += [("config", path) for path in config]
    flags += [("require", name) for name in several(require)]
    own = [f"--{flag}={os.fspath(value)}" for flag, value in flags if value is not None]
    own += ["--latest"] if latest else []
    return Auditor([*own, *Auditor.of(settings, fail_on, policy, plugins).flags]).report([], paths)


@dataclass(frozen=True)
class Auditor:
    """The binary, with some of its options."""

    flags: Sequence[str] = ()
    folder: str | None = None
    """Its working directory."""

    @staticmethod
    def of(
        settings: Mapping[str, object] | None,
        fail_on: FailOn | None,
        policy: StrPath | Literal[False] | None,
        plugins: StrPath | Iterable[StrPath],
    ) -> Auditor:
        flags: list[tuple[str, StrPath | None]] = [("fail-on", fail_on), ("policy", policy or None)]
        # A plugin in Python imports what its caller does.
        flags += [("python", sys.executable or None)]
        flags += [("set", assignment) for assignment in assignments(settings)]
        flags += [("plugin-dir" if os.path.isdir(path) else "plugin", path) for path in several(plugins)]
        options = [f"--{flag}={os.fspath(value)}" for flag, value in flags if value is not None]
        return Auditor(options + (["--no-policy"] if policy is False else []))

    def report(self, command: Sequence[str], paths: Iterable[StrPath]) -> Report:
        ran = self._run([*command, "--format=json", *self.flags, "--", *(os.fspath(it) for it in paths)], b"")
        try:
            report = parse_report(json.loads(ran.stdout), passed=ran.returncode == 0)
        except (ValueError, KeyError, TypeError):
            report = None
        if report is None or ran.returncode not in (0, 1):
            raise AuditError(_said(ran), report)
        return report

    def ask(self, *command: str, about: str = "") -> Any:
        """Puts one of the questions that only this package asks."""
        ran = self._run(["for-python", *command], about.encode())
        if ran.returncode != 0:
            raise AuditError(_said(ran))
        return json.loads(ran.stdout)

    def _run(self, arguments: list[str], given: bytes) -> subprocess.CompletedProcess[bytes]:
        binary = find_binary()
        try:
            return subprocess.run([binary, *arguments], input=given, capture_output=True, check=False, cwd=self.folder)
        except OSError as error:
            raise AuditError(f"cannot run {binary}: {error.strerror}; install {DISTRIBUTION} again") from error


def _said(ran: subprocess.CompletedProcess[bytes]) -> str:
    said = ran.stderr.decode(errors="replace").split("\nFor more information")[0].strip()
    return said or f"{ran.args[0]} ended with status {ran.returncode} and no report"


def assignments(settings: Mapping[str, object] | None) -> list[str]:
    return [f"{key}={_spell(value)}" for key, value in (settings or {}).items()]


def find_binary() -> str:
    """The binary that came with this package. `PATH` is not searched: other programs are called `audit` too."""
    if chosen := os.environ.get("AUDIT_BINARY"):
        return chosen
    try:
        files = metadata.files(DISTRIBUTION) or []
    except metadata.PackageNotFoundError:
        files = []
    places = [str(file.locate()) for file in files if file.name == "audit"]
    # `pip install --target` moves scripts beside the package, and records where they were before.
    places.append(os.path.join(os.path.dirname(os.path.dirname(__file__)), "bin", "audit"))
    for place in filter(os.path.isfile, places):
        return os.path.realpath(place)
    raise AuditError(f"the `audit` binary is missing; install {DISTRIBUTION} again, or set AUDIT_BINARY to its path")


def several(given: StrPath | Iterable[StrPath]) -> list[StrPath]:
    return [given] if isinstance(given, (str, os.PathLike)) else list(given)


def _spell(value: object) -> str:
    if isinstance(value, (list, tuple, set)):
        return ",".join(map(_spell, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
