"""`LightningAuditCallback`: the gate and the watch, for a Lightning `Trainer`."""

from __future__ import annotations

import sys
from importlib import import_module, util
from pathlib import Path
from typing import Any

from ._keeper import Keeper
from ._options import CallbackOptions
from ._subject import Subject, own_folder
from ._watch import Watch

# Lightning is published under two names, and each Trainer takes only its own package's callbacks.
_IS_OLD_NAME = "lightning" not in sys.modules and (
    "pytorch_lightning" in sys.modules or not util.find_spec("lightning")
)
_Callback: Any = import_module(
    "pytorch_lightning" if _IS_OLD_NAME and util.find_spec("pytorch_lightning") else "lightning.pytorch"
).Callback


class LightningAuditCallback(CallbackOptions, _Callback):
    """Audits the model and the first batch before the first update, and watches the run.

    `path` is where a bad start or step is kept, by default `_captured-step` in the trainer's `default_root_dir`. The
    other options are those of `AuditCallback`.
    """

    def on_train_start(self, trainer: Any, module: Any) -> None:
        subject = Subject(trainer.strategy.model, trainer.optimizers)
        path = own_folder(Path(trainer.default_root_dir, "_captured-step") if self._path is None else self._path)
        self._watch = Watch(subject, path, self._on_fault, Keeper(subject, self._auditor), gate="all")

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        if (watch := self._watch) is not None:
            self._watch = None
            watch.__exit__(type(exception), exception, None)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        if (watch := self._watch) is not None:
            self._watch = None
            watch.close()
