"""What the benchmarks share: rows of random tokens, and a whole process's time and memory."""

import json
import os
import random
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass
class Measured:
    seconds: float
    gibibytes: float
    output: Any


def measure(command: list[str]) -> Measured:
    """Runs a command that prints JSON. The memory is its peak resident set, as Linux reports it."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 1):
        raise SystemExit(f"failed: {' '.join(command)}")
    return Measured(time.perf_counter() - start, usage.ru_maxrss / 2**20, json.loads(output))


def replay(audit: str, model: str, rows: Path, steps: int, settings: str, fix: str = "") -> Measured:
    command = [audit, "replay", model, "--data", str(rows), "--steps", str(steps), "--format", "json"]
    command += ["--device", "cpu"]
    command += [f"--set={setting}" for setting in settings.split()] + [f"--fix={change}" for change in fix.split()]
    return measure(command)


def write_rows(path: Path, count: int, length: int) -> Path:
    generator = random.Random(0)
    rows = [{"input_ids": [generator.randrange(10, 30_000) for _ in range(length)]} for _ in range(count)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
