"""Messages to and from the binary: pickles of plain data, each after its length."""

from __future__ import annotations

import io
import os
import pickle
import socket
import threading
import time
from collections.abc import Callable, Generator, Mapping
from types import SimpleNamespace
from typing import Any

_BUSY_EVERY = 0.05


class Unavailable(Exception):
    """Values or rows cannot be read. The report says why, whether or not the plugin catches it."""


class Link:
    def __init__(self) -> None:
        self._file = socket.socket(fileno=os.dup(0)).makefile("rwb")
        self._turn = threading.RLock()
        self._rows: Generator[Any] | None = None
        # A library that asks a question must not read the binary's next message as the answer.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def send(self, message: object) -> None:
        encoded = pickle.dumps(message, protocol=3)
        with self._turn:
            self._file.write(len(encoded).to_bytes(8, "little") + encoded)
            self._file.flush()

    def receive(self) -> Any:
        length = int.from_bytes(self._file.read(8), "little")
        return pickle.loads(self._file.read(length)) if length else None

    def ask(self, request: object, wanted: str) -> Any:
        with self._turn:
            self.send(request)
            answer = self.receive()
        if isinstance(answer, dict) and "Unavailable" in answer:
            raise Unavailable(answer["Unavailable"])
        return answer[wanted] if isinstance(answer, dict) else None

    def rows(self) -> Generator[Any]:
        if self._rows is not None and self._rows.gi_frame is not None:  # type: ignore[attr-defined]
            raise RuntimeError("rows() is under way already; finish that loop first")
        self._rows = self._stream()
        return self._rows

    def leave_rows(self) -> None:
        if self._rows is not None:
            self._rows.close()

    def _stream(self) -> Generator[Any]:
        request, told = "Rows", time.monotonic()
        while (batch := self.ask(request, "Rows")) is not None:
            request, rest = "More", io.BytesIO(batch)
            try:
                while rest.tell() < len(batch):
                    yield pickle.load(rest)
                    if time.monotonic() - told > _BUSY_EVERY:
                        self.send("Busy")
                        told = time.monotonic()
            except GeneratorExit:
                self.send("Stop")
                raise


def attributes(record: Any) -> Any:
    """Its dicts as objects, all the way down."""
    if isinstance(record, dict):
        return SimpleNamespace(**{key: attributes(item) for key, item in record.items()})
    return [attributes(item) for item in record] if isinstance(record, list) else record


def decoded(value: Any, tensor: Callable[[int], object] = int) -> Any:
    """One of the SDK's `Value`s, as Python's own types."""
    if value == "Null":
        return None
    [(kind, inner)] = value.items()
    if kind == "List":
        return [decoded(item, tensor) for item in inner]
    if kind == "Map":
        return {key: decoded(item, tensor) for key, item in inner}
    return tensor(inner) if kind == "Tensor" else inner


def encoded(value: Any) -> object:
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None:
        return "Null"
    if isinstance(value, bool):
        return {"Bool": value}
    if isinstance(value, int) and abs(value) < 1 << 63:
        return {"Int": int(value)}
    if isinstance(value, (int, float)):
        return {"Float": float(value)}
    if isinstance(value, Mapping):
        return {"Map": entries(value)}
    if isinstance(value, (list, tuple, set, frozenset)):
        return {"List": [encoded(item) for item in (value if isinstance(value, (list, tuple)) else sorted(value))]}
    return {"Text": text(value)}


def entries(mapping: Mapping[Any, Any] | None) -> list[tuple[str, object]]:
    return [(text(key), encoded(item)) for key, item in (mapping or {}).items()]


def text(value: object) -> str:
    """A plain `str` with no lone surrogate."""
    return str(value).encode(errors="replace").decode()
