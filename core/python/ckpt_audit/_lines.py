"""Which line of the user's code is running."""

from __future__ import annotations

import functools
import linecache
import os
import sys
from types import FrameType
from typing import NamedTuple

_PACKAGE = os.path.dirname(__file__) + os.sep
# These only pass calls on.
_PLUMBING = ("torch", "accelerate", "deepspeed", "contextlib", "functools", "threading", "runpy", "ckpt_audit")
_LIBRARY_FOLDERS = ("site-packages", "dist-packages")


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.number).strip()[:160]


class Place(NamedTuple):
    """The innermost line outside PyTorch and, if that is a library's, the user's own line that led to it."""

    line: Line | None = None
    caller: Line | None = None

    def within(self, outer: Place) -> Place:
        """Takes from `outer` what is not known."""
        if self.line is None:
            return outer
        if self.caller is None and _is_of_library(self.line.file) and outer.line is not None:
            return Place(self.line, outer.caller if _is_of_library(outer.line.file) else outer.line)
        return self


def here(boundary: FrameType | None = None, is_brief: bool = False) -> Place:
    """Looks no further out than `boundary`. A brief one has no caller."""
    frame: FrameType | None = sys._getframe(1)
    line = None
    while frame is not None and frame is not boundary:
        file = frame.f_code.co_filename
        if frame.f_code.co_name == "_engine_run_backward":
            break
        if not frame.f_code.co_name.startswith("__torch_") and not _is_plumbing(file, frame.f_globals.get("__name__")):
            found = Line(file, frame.f_lineno)
            if is_brief or not _is_of_library(file):
                return Place(found) if line is None else Place(line, found)
            line = line or found
        frame = frame.f_back
    return Place(line)


@functools.cache
def _is_plumbing(file: str, module: str | None) -> bool:
    return file.startswith((_PACKAGE, "<frozen", "<eval_with_key")) or str(module).partition(".")[0] in _PLUMBING


@functools.cache
def _is_of_library(file: str) -> bool:
    return any(part in _LIBRARY_FOLDERS for part in file.split(os.sep))
