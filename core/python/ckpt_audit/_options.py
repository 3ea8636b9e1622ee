"""The options that every trainer's callback takes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Literal

from ._check import Auditor, FailOn, StrPath
from ._watch import OnFault, Watch, require_on_fault


class CallbackOptions:
    def __init__(
        self,
        path: StrPath | None = None,
        *,
        settings: Mapping[str, object] | None = None,
        fail_on: FailOn | None = None,
        policy: StrPath | Literal[False] | None = None,
        plugins: StrPath | Iterable[StrPath] = (),
        on_fault: OnFault = "stop",
    ) -> None:
        require_on_fault(on_fault)
        self._path, self._on_fault = path, on_fault
        self._auditor = Auditor.of(settings, fail_on, policy, plugins)
        self._watch: Watch | None = None
