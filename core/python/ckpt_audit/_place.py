"""Where `AuditCallback` keeps a step. It holds training rows, and `push_to_hub` uploads the output folder."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ._check import StrPath
from ._folder import remove_steps
from ._report import AuditError
from ._subject import own_folder

_USUAL = "_captured-step"
# At the top of the output folder, these are all that Trainer leaves out. It may upload each save by itself.
_NOT_UPLOADED = "_"


class Place:
    def __init__(self, chosen: StrPath | None, args: Any) -> None:
        self._output = Path(args.output_dir).resolve()
        self._is_usual, self._is_pushed = chosen is None, args.push_to_hub
        self.path = self._output / _USUAL if chosen is None else Path(chosen).expanduser().resolve()

    def prepare(self) -> None:
        """Before training. An earlier run's step stays for now, unless it would be uploaded or is in the way."""
        is_exposed = self._is_inside() and not self.path.relative_to(self._output).parts[0].startswith(_NOT_UPLOADED)
        if is_exposed and self._is_pushed:
            raise AuditError(
                f"push_to_hub would upload the training rows in {self.path}; "
                f"give AuditCallback a path outside {self._output}, or none"
            )
        if (uploaded := self._output / _USUAL.lstrip(_NOT_UPLOADED)) != self.path:
            remove_steps(uploaded)
        if self._is_usual:
            try:
                own_folder(self.path)
            except AuditError:
                # As when the earlier run had another number of ranks.
                remove_steps(self.path)

    def clear(self) -> None:
        """After a healthy run, which makes an earlier one's step obsolete. A folder of the user's own is left."""
        if self._is_inside():
            remove_steps(self.path)

    def _is_inside(self) -> bool:
        return self._output in self.path.parents
