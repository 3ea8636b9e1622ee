"""The Python package's tests, with their models on the GPU."""

import importlib.util
import os
import re
import sys
from collections.abc import Iterator

from machine import ROOT, Machine, Result, judged

# The others use no GPU, or two ranks.
FILES = ["capture", "compile", "diagnosis", "fixes", "origin", "replay", "trainers", "watch"]
MOST_OVERHEAD, MOST_STEPS_TO_FIND = 1.02, 5.0


def tests(machine: Machine) -> Iterator[Result]:
    return _pytest(machine, "Python package", FILES)


def engine(machine: Machine) -> Iterator[Result]:
    return _pytest(machine, "PyTorch engine", ["engine"])


def watch_speed(machine: Machine) -> Iterator[Result]:
    size = "--random=tiny --device=cpu" if machine.rehearses else "--random=1b --rows=4 --tokens=1024 --device=cuda"
    script = ROOT / "tests/python/bench_overhead.py"
    ran = machine.run(
        sys.executable, script, *size.split(), "--clip", "--no-capture", environment=_environment(machine)
    )
    ratios = dict(re.findall(r"^(watch|finding the line).*?: ([\d.]+)x", ran.stdout, re.MULTILINE))
    for name, most in (("watch", MOST_OVERHEAD), ("finding the line", MOST_STEPS_TO_FIND)):
        is_met = name in ratios and (machine.rehearses or float(ratios[name]) <= most)
        yield judged(
            name, [] if is_met else [f"the target is {most}x; {ran.stderr[-200:]}"], f"{ratios.get(name)}x a step"
        )


def _environment(machine: Machine) -> dict[str, str]:
    environment = machine.environment() | {
        "AUDIT_BINARY": str(machine.binary),
        "TEST_DEVICE": "cpu" if machine.rehearses else "cuda",
        "PYTHONPATH": os.pathsep.join([str(ROOT / "core/python"), *filter(None, [os.environ.get("PYTHONPATH")])]),
    }
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[machine.ordinal] if visible else str(machine.ordinal)
    return environment


def _pytest(machine: Machine, title: str, names: list[str]) -> Iterator[Result]:
    needed = ("pytest", "xdist", "trl", "lightning", "bitsandbytes")
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        yield Result("NOT RUN", title, f"it needs {', '.join(missing)}")
        return
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-n", str(min(12, len(os.sched_getaffinity(0))))]
    files = [ROOT / f"tests/python/test_{name}.py" for name in names]
    ran = machine.run(sys.executable, "-m", "pytest", *options, *files, environment=_environment(machine))
    summary = (ran.stdout or ran.stderr).strip().rpartition("\n")[2]
    if ran.code:
        print(ran.stdout, ran.stderr, file=sys.stderr)
    yield judged(title, [summary] * bool(ran.code), summary)
