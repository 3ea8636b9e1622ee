"""Loads a plugin's file, and calls its `check` for each checkpoint."""

from __future__ import annotations

import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType

from ..plugin import Report, Rule, Run
from .wire import Link, encoded, text

_ABI = (1, 1)


def serve(file: str) -> None:
    link, path = Link(), Path(file)
    try:
        module = _load(path)
        rules = getattr(module, "RULES", None) or [it for it in vars(module).values() if isinstance(it, Rule)]
        if not callable(getattr(module, "check", None)) or not rules:
            return link.send({"Refused": "it needs a Rule and a function check(run, report); see `audit plugins new`"})
        description = _describe(module, path, list(dict.fromkeys(rules)))
    except Exception as error:
        return link.send({"Raised": _explain(error, path)})
    link.send({"Loaded": description})

    while (message := link.receive()) is not None:
        report, failure = Report(), None
        try:
            module.check(Run(link, message["Check"]), report)
        except Exception as error:
            failure = _explain(error, path)
        link.leave_rows()
        sys.stdout.flush()
        link.send({"Done": report._outcome | {"failure": failure, "supply_failure": None}})


def _load(path: Path) -> ModuleType:
    # Last, so that a file beside it can be imported and can hide no library.
    sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _describe(module: ModuleType, path: Path, rules: list[Rule]) -> dict[str, object]:
    def describe(rule: Rule) -> dict[str, object]:
        options = [
            {"name": text(name), "summary": text(option.summary), "default": encoded(option.default)}
            for name, option in rule.options.items()
        ]
        texts = {key: text(getattr(rule, key)) for key in ("name", "summary", "explanation")}
        return {**texts, "symptom": bool(rule.symptom), "options": options}

    return {
        "name": text(getattr(module, "NAME", path.stem.removeprefix("audit_plugin_").replace("_", "-"))),
        "version": text(getattr(module, "VERSION", "0.1.0")),
        "summary": text((module.__doc__ or "").strip().partition("\n")[0].removesuffix(".")),
        "abi": _ABI,
        "rules": [describe(rule) for rule in rules],
    }


def _explain(error: Exception, path: Path) -> str:
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    place = f" ({path.name}:{own[-1].lineno})" if own else ""
    cure = f", in {sys.executable}; install it, or name another Python with --python"
    return text(f"it raised {type(error).__name__}: {error}{place}{cure * isinstance(error, ModuleNotFoundError)}")
