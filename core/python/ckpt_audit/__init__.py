"""Finds out why a fine-tune's loss is NaN, from a live PyTorch process or from its files.

`check` needs nothing else. The others need PyTorch, and each callback needs its trainer too.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from ._check import check
from ._report import AuditError, AuditFailed, Finding, Report, Skipped

if TYPE_CHECKING:
    from ._callback import AuditCallback as AuditCallback
    from ._capture import Capture as Capture
    from ._capture import capture as capture
    from ._lightning import LightningAuditCallback as LightningAuditCallback
    from ._replay import load_batch as load_batch
    from ._replay import replay as replay
    from ._watch import Watch as Watch
    from ._watch import watch as watch

# The others are left out, so that `import *` works without PyTorch.
__all__ = ["AuditError", "AuditFailed", "Finding", "Report", "Skipped", "check"]

_ON_FIRST_USE = {
    "AuditCallback": "._callback",
    "Capture": "._capture",
    "capture": "._capture",
    "LightningAuditCallback": "._lightning",
    "load_batch": "._replay",
    "replay": "._replay",
    "Watch": "._watch",
    "watch": "._watch",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            module = import_module(_ON_FIRST_USE[name], __name__)
        except ModuleNotFoundError as error:
            if error.name not in ("torch", "transformers", "lightning"):
                raise
            advice = f"ckpt_audit.{name} needs {error.name}; run `pip install {error.name}`"
            raise ModuleNotFoundError(advice, name=error.name) from None
        return globals().setdefault(name, getattr(module, name))
