"""Every Python that `audit run` starts imports this first. It waits for `import torch`, and then starts the watch."""

import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))


def _note(name: str, text: str = "") -> None:
    """The binary tells from these why it saw no update."""
    try:
        with open(os.path.join(os.environ["AUDIT_RUN"], name), "w") as file:
            file.write(text)
    except (KeyError, OSError):
        pass


class _AfterTorch:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch":
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, others), None)
        if hasattr(getattr(spec, "loader", None), "exec_module"):
            run = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                run(module)
                self._start()

            spec.loader.exec_module = exec_module
        return spec

    def _start(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        _note("saw-torch")
        try:
            importlib.import_module("ckpt_audit._run.automatic").start()
        except Exception as error:
            _note("cannot-watch", f"{sys.executable}: {type(error).__name__}: {error}")


def _run_the_one_that_this_hides() -> None:
    places = [place for place in sys.path if os.path.abspath(place) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec(__name__, places)
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


if __name__ == "sitecustomize":
    _note("saw-python")
    sys.meta_path.insert(0, _AfterTorch())
    _run_the_one_that_this_hides()
