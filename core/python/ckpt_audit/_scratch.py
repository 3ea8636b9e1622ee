"""Temporary folders beside a captured step. They hold rows and copies of the weights, so none may outlast its use."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import secrets
import shutil
import weakref
from pathlib import Path
from typing import IO

_LOCK = ".lock"


class Scratch:
    """A folder that is made on first use, and removed by `remove` or when this object or the process ends."""

    def __init__(self, beside: Path) -> None:
        # `push_to_hub` passes over what begins with `_`.
        self._folder = beside.with_name(f"_{beside.name}.{secrets.token_hex(4)}.tmp")
        self._locks: list[IO[str]] = []
        self.remove = weakref.finalize(self, _remove, self._folder, self._locks, os.getpid())

    def place(self, name: str) -> Path:
        """A path inside it. It is hidden, so that `audit` passes over what a killed process leaves behind."""
        if not self._locks:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._locks.append((self._folder / _LOCK).open("w"))
            # Some cluster file systems have no locks.
            with contextlib.suppress(OSError):
                fcntl.flock(self._locks[0], fcntl.LOCK_EX)
        return self._folder / f".{name}"


def sweep(beside: Path) -> None:
    """Removes what killed processes left beside this path."""
    is_scratch = re.compile(rf"[_.]+{re.escape(beside.name.lstrip('_.'))}(\.[0-9a-f]+\.(tmp|old|gate))+").fullmatch
    with contextlib.suppress(OSError):
        for folder in beside.parent.iterdir():
            if is_scratch(folder.name) and not _is_in_use(folder):
                shutil.rmtree(folder, ignore_errors=True)


def _is_in_use(folder: Path) -> bool:
    try:
        with (folder / _LOCK).open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _remove(folder: Path, locks: list[IO[str]], owner: int) -> None:
    # A data loader's forked worker inherits the object.
    if os.getpid() == owner:
        for lock in locks:
            lock.close()
        shutil.rmtree(folder, ignore_errors=True)
