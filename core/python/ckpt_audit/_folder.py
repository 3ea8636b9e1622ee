"""Builds a captured step beside its place, and moves it there whole."""

from __future__ import annotations

import json
import math
import os
import secrets
import shutil
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from . import _safetensors
from ._report import AuditError

FORMAT = "ckpt-audit-captured-step"
VERSION = 1
MANIFEST = "captured-step.json"
# Copies up to this many bytes wait in host memory. The rest go to disk at once.
_HELD_BYTES = 4 << 30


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
        # Hidden, so that `audit` passes over what a killed process leaves behind.
        self._staging = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
        self._held: dict[str, dict[str, Tensor]] = {}
        self._room = _HELD_BYTES
        self._files: set[str] = set()
        self._clean_up = weakref.finalize(self, _remove, self._staging, os.getpid())

    def __contains__(self, file: str) -> bool:
        return file in self._files

    def keep(self, file: str, tensors: Mapping[str, Tensor]) -> None:
        """Takes the values as they are now."""
        size = sum(map(_safetensors.size_of, tensors.values()))
        if size > self._room:
            self.write(file, tensors)
            return
        self._room -= size
        self._held[file] = {name: _safetensors.on_host(tensor, copy=True) for name, tensor in tensors.items()}
        self._files.add(file)

    def kept(self, file: str) -> Iterable[tuple[str, Tensor]]:
        return self._held[file].items() if file in self._held else _safetensors.read(self._staging / file)

    def write(self, file: str, tensors: Mapping[str, Tensor]) -> None:
        _safetensors.write(self._place_of(file), tensors)

    def write_lines(self, file: str, lines: Iterable[str]) -> None:
        with self._place_of(file).open("w", encoding="utf-8") as out:
            out.writelines(f"{line}\n" for line in lines)
            out.flush()
            os.fsync(out.fileno())

    def publish(self, manifest: Mapping[str, Any], calls: Iterable[Mapping[str, Any]]) -> None:
        while self._held:
            self.write(*self._held.popitem())
        head = {"format": FORMAT, "version": VERSION, "files": sorted(self._files), **manifest}
        # A line for each field and each call, so that the file can be read and searched.
        lines = ["{", *(f'"{key}": {to_json(value)},' for key, value in head.items())]
        self.write_lines(MANIFEST, [*lines, '"calls": [', ",\n".join(map(to_json, calls)), "]}"])

        require_replaceable(self.path)
        earlier = self._staging.with_suffix(".old")
        if self.path.exists():
            self.path.rename(earlier)
        try:
            self._staging.rename(self.path)
        except OSError:
            if earlier.exists():
                earlier.rename(self.path)
            raise
        shutil.rmtree(earlier, ignore_errors=True)

    def discard(self) -> None:
        self._held.clear()
        self._clean_up()

    def _place_of(self, file: str) -> Path:
        self._staging.mkdir(parents=True, exist_ok=True)
        self._files.add(file)
        return self._staging / file


def _remove(staging: Path, owner: int) -> None:
    # A data loader's forked worker inherits the draft.
    if os.getpid() == owner:
        shutil.rmtree(staging, ignore_errors=True)


def to_json(value: object) -> str:
    """Strict JSON, in which non-finite numbers are the strings `nan`, `inf` and `-inf`."""
    return json.dumps(_plain(value), allow_nan=False)


def _plain(value: object) -> object:
    if isinstance(value, float):
        return value if math.isfinite(value) else str(float(value))
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if isinstance(value, (set, frozenset)):
        return sorted(map(str, value))
    return str(value).removeprefix("torch.")
