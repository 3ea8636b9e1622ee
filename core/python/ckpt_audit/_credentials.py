"""Keeps passwords and tokens out of captured steps, by the patterns that the binary hides in reports."""

from __future__ import annotations

import re
from importlib import resources
from typing import Any

_HIDDEN = "***"
_LISTED = resources.files("ckpt_audit").joinpath("credentials.txt").read_text(encoding="utf-8").splitlines()
_NAME, *_LINES = (line for line in _LISTED if line and not line.startswith("#"))
_PATTERNS = [re.compile(line.replace("<name>", _NAME), re.IGNORECASE) for line in _LINES]
# Python's matcher takes quadratic time over one word.
_LONG_WORD = re.compile(r"\S{4096,}")


def redact(text: str) -> str:
    text = _LONG_WORD.sub(_HIDDEN, text)
    for pattern in _PATTERNS:
        text = pattern.sub(_without_group, text)
    return text


def scrub(value: Any, is_named: bool = False) -> Any:
    """JSON's values, without the credentials in their texts, and without any text whose key names one."""
    if isinstance(value, dict):
        return {redact(key): scrub(item, is_named or _is_named(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [scrub(item, is_named) for item in value]
    if isinstance(value, str):
        return _HIDDEN if is_named else redact(value)
    return value


def _is_named(key: str) -> bool:
    return redact(f"{key}=anything") == f"{key}={_HIDDEN}"


def _without_group(found: re.Match[str]) -> str:
    start, end = found.span(found.lastindex or 0)
    return found.string[found.start() : start] + _HIDDEN + found.string[end : found.end()]


def describe(error: BaseException) -> str:
    """An exception as a captured step has it."""
    return redact(f"{type(error).__name__}: {error}")[:500]
