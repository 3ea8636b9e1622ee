"""Builds a captured step beside its place, and moves it there whole."""

from __future__ import annotations

import contextlib
import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from . import _safetensors
from ._credentials import scrub
from ._report import AuditError
from ._scratch import Scratch, sweep
from ._tensors import size_of

FORMAT = "ckpt-audit-captured-step"
VERSION = 1
MANIFEST = "captured-step.json"
# Copies up to this many bytes wait in host memory. The rest go to disk at once.
_HELD_BYTES = 16 << 20


def require_replaceable(path: Path) -> None:
    """Refuses a place where writing would destroy anything but an earlier captured step, or would fail."""
    if path.is_dir():
        others = sorted(set(os.listdir(path)) - _files_of_step(path))
        if others:
            raise AuditError(f"{path} holds {others[0]}, which is no part of a captured step; give a new folder")
        if os.path.ismount(path) or path == Path.cwd():
            raise AuditError(f"{path} is a mount point or the working directory; give a new folder inside it")
    elif path.exists():
        raise AuditError(f"{path} is a file; give a new folder for the captured step")
    above = next(folder for folder in path.parents if folder.exists())
    if not above.is_dir() or not os.access(above, os.W_OK | os.X_OK):
        raise AuditError(f"cannot write {path}: {above} is not a writable folder; give another place")
    if (path.parent / MANIFEST).exists():
        raise AuditError(f"{path} would lie inside the captured step {path.parent}; remove that, or give a new folder")


def remove_steps(path: Path) -> None:
    """Removes the captured step at `path`, or those of its ranks, and their leftovers. Any other file stays."""
    ranks = {found.name.strip("_.").partition(".")[0] for found in path.glob("*rank-[0-9]*")}
    for folder in [*(path / rank for rank in ranks), path]:
        sweep(folder)
        with contextlib.suppress(OSError):
            # The manifest goes last, since it says what else may.
            for name in sorted(_files_of_step(folder) & set(os.listdir(folder)), key=MANIFEST.__eq__):
                (folder / name).unlink()
            folder.rmdir()


def _files_of_step(path: Path) -> set[str]:
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        names = {MANIFEST, *manifest["files"]} if manifest["format"] == FORMAT else set()
        return {name for name in names if (path / name).is_file()}
    except (OSError, ValueError, KeyError, TypeError):
        return set()


class Draft:
    """A captured step in the making. Nothing is at `path` until `publish`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._scratch = Scratch(path)
        self._held: dict[str, dict[str, Tensor]] = {}
        self._room = _HELD_BYTES
        self._files: set[str] = set()

    def __contains__(self, file: str) -> bool:
        return file in self._files

    def keep(self, file: str, tensors: Mapping[str, Tensor]) -> None:
        """Takes the values as they are now."""
        size = sum(map(size_of, tensors.values()))
        if size > self._room:
            self.write(file, tensors)
            return
        self._room -= size
        self._held[file] = {name: _safetensors.on_host(tensor, copy=True) for name, tensor in tensors.items()}
        self._files.add(file)

    def kept(self, file: str) -> Iterable[tuple[str, Tensor]]:
        return self._held[file].items() if file in self._held else _safetensors.read(self._place_of(file))

    def write(self, file: str, tensors: Mapping[str, Tensor]) -> None:
        _safetensors.write(self._place_of(file), tensors)

    def write_lines(self, file: str, lines: Iterable[str]) -> None:
        with self._place_of(file).open("w", encoding="utf-8") as out:
            out.writelines(f"{line}\n" for line in lines)

    def write_config(self, file: str, config: Mapping[str, Any]) -> None:
        self.write_lines(file, [to_json(scrub(plain(config)))])

    def publish(self, manifest: Mapping[str, Any], calls: Iterable[Mapping[str, Any]], is_lasting: bool = True) -> None:
        while self._held:
            self.write(*self._held.popitem())
        head = {"format": FORMAT, "version": VERSION, "files": sorted(self._files), **scrub(plain(manifest))}
        # A line for each field and each call, so that the file can be read and searched.
        lines = ["{", *(f'"{key}": {to_json(value)},' for key, value in head.items())]
        self.write_lines(MANIFEST, [*lines, '"calls": [', ",\n".join(map(to_json, calls)), "]}"])

        for file in self._files if is_lasting else ():
            with self._place_of(file).open("rb") as written:
                os.fsync(written.fileno())
        require_replaceable(self.path)
        staging, earlier = self._scratch.place("new"), self._scratch.place("old")
        if self.path.exists():
            self.path.rename(earlier)
        try:
            staging.rename(self.path)
        except OSError:
            if earlier.exists():
                earlier.rename(self.path)
            raise
        self.discard()

    def discard(self) -> None:
        self._held.clear()
        self._scratch.remove()

    def _place_of(self, file: str) -> Path:
        staging = self._scratch.place("new")
        staging.mkdir(exist_ok=True)
        self._files.add(file)
        return staging / file


def to_json(value: object) -> str:
    """Strict JSON, in which non-finite numbers are the strings `nan`, `inf` and `-inf`."""
    return json.dumps(plain(value), allow_nan=False)


def plain(value: object) -> object:
    if isinstance(value, float):
        return value if math.isfinite(value) else str(float(value))
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if isinstance(value, (set, frozenset)):
        return sorted(map(str, value))
    return str(value).removeprefix("torch.")
