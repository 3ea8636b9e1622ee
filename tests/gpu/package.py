"""The Python package's tests, with their models on the GPU."""

import importlib.util
import os
import sys
from collections.abc import Iterator

from machine import ROOT, Machine, Result, judged

# The others use no GPU.
FILES = ["capture", "diagnosis", "replay", "trainers", "watch"]


def tests(machine: Machine) -> Iterator[Result]:
    if missing := [name for name in ("pytest", "xdist", "trl") if importlib.util.find_spec(name) is None]:
        yield Result("NOT RUN", "Python package", f"it needs {', '.join(missing)}")
        return
    environment = machine.environment() | {
        "AUDIT_BINARY": str(machine.binary),
        "TEST_DEVICE": "cpu" if machine.rehearses else "cuda",
        "PYTHONPATH": os.pathsep.join([str(ROOT / "core/python"), *filter(None, [os.environ.get("PYTHONPATH")])]),
    }
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[machine.ordinal] if visible else str(machine.ordinal)
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-n", str(min(12, len(os.sched_getaffinity(0))))]
    files = [ROOT / f"tests/python/test_{name}.py" for name in FILES]
    ran = machine.run(sys.executable, "-m", "pytest", *options, *files, environment=environment)
    summary = (ran.stdout or ran.stderr).strip().rpartition("\n")[2]
    if ran.code:
        print(ran.stdout, ran.stderr, file=sys.stderr)
    yield judged("Python package", [summary] * bool(ran.code), summary)
