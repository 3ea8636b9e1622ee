"""What the parts of the check share: the binary, the GPU, a scratch folder and a deadline."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from driver import Driver

ROOT = Path(__file__).resolve().parents[2]
SAMPLES = ROOT / "checkpoints"

Word = str | Path


@dataclass
class Result:
    status: Literal["ok", "FAILED", "MISSED", "NOT RUN", "rehearsed"]
    name: str
    detail: str

    def __str__(self) -> str:
        return f"{self.status:9} {self.name}: {self.detail}"


def judged(name: str, faults: list[str], otherwise: str) -> Result:
    if not faults:
        return Result("ok", name, otherwise)
    return Result("FAILED", name, "; ".join(faults[:4]) + (f"; and {len(faults) - 4} more" if len(faults) > 4 else ""))


@dataclass
class Ran:
    code: int
    stdout: str
    stderr: str
    seconds: float
    line: str

    @cached_property
    def report(self) -> Any:
        if self.code not in (0, 1) or not self.stdout:
            raise RuntimeError(f"exit {self.code}: {self.stderr.strip()[-1500:]}\nfrom {self.line}")
        return json.loads(self.stdout)


class Machine:
    def __init__(self, binary: Path, scratch: Path, ordinal: int) -> None:
        self.binary, self.scratch, self.ordinal = binary, scratch, ordinal
        self.gpu = f"cuda:{ordinal}"
        self.driver = "libcuda.so.1"
        self.rehearses = False
        self.deadline = time.monotonic()
        self.libraries = [folder for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder]

    def rehearse_on(self, stand_in: Path) -> None:
        self.rehearses, self.driver = True, str(stand_in / "libcuda.so.1")
        self.libraries.insert(0, str(stand_in))

    def run(self, *command: Word, environment: dict[str, str] | None = None) -> Ran:
        start, line = time.monotonic(), shlex.join(map(str, command))
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=environment, cwd=SAMPLES, start_new_session=True, **pipes) as process:
            try:
                stdout, stderr = process.communicate(timeout=max(self.deadline - start, 0))
            except BaseException as error:
                os.killpg(process.pid, signal.SIGKILL)
                if isinstance(error, subprocess.TimeoutExpired):
                    raise TimeoutError(f"this part's time ran out during {line}") from None
                raise
        return Ran(process.returncode, stdout, stderr, time.monotonic() - start, line)

    def environment(self) -> dict[str, str]:
        # Without a cache that it can write to, the driver would compile the kernels again for every run.
        cache = {
            "CUDA_CACHE_PATH": f"{tempfile.gettempdir()}/audit-cuda-cache-{os.getuid()}",
            "CUDA_CACHE_DISABLE": "0",
        }
        return os.environ | cache | {"LD_LIBRARY_PATH": ":".join(self.libraries)}

    def audit(self, device: str, *arguments: Word, under: tuple[Word, ...] = ()) -> Ran:
        """Relative paths are samples."""
        flags = ["--device", device, "--format", "json"]
        return self.run(*under, self.binary, *arguments, *flags, environment=self.environment())

    def pytorch(self, *arguments: Word) -> Ran:
        device = "cpu" if self.rehearses else self.gpu
        return self.run(sys.executable, ROOT / "tests/gpu/reference.py", device, *arguments)

    def against_target(self, name: str, is_met: bool, detail: str) -> Result:
        return Result("rehearsed" if self.rehearses else "ok" if is_met else "MISSED", name, detail)

    @cached_property
    def device(self) -> Driver:
        return Driver(self.driver, self.ordinal)

    def plugin(self, source: str) -> Path:
        library = self.scratch / f"{Path(source).stem}.so"
        if not library.exists():
            flags = ["-shared", "-fPIC", "-I", str(ROOT / "core/sdk/include")]
            subprocess.run(["cc", *flags, str(ROOT / source), "-ldl", "-o", str(library)], check=True)
        return library
