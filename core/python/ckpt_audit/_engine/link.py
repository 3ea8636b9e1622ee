"""Messages from the binary, and the tensors that it reads. No checkpoint is unpickled here."""

from __future__ import annotations

import json
from typing import Any

import torch
from torch import Tensor

from .._folder import to_json
from .._safetensors import memory_of

Message = dict[str, Any]


class Refusal(Exception):
    """Why a run cannot be made, as the user is told."""


class Link:
    def __init__(self, file: Any) -> None:
        self._file = file

    def receive(self) -> Message | None:
        line = self._file.readline()
        return json.loads(line) if line else None

    def send(self, message: Message) -> None:
        self._file.write(to_json(message).encode() + b"\n")
        self._file.flush()

    def read(self, stored: Message, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.empty(stored["shape"], dtype=torch.float32, device="cpu")
        self.send({"read": stored["id"]})
        self._file.readinto(memory_of(values))
        return values.to(dtype or getattr(torch, stored["dtype"]))
