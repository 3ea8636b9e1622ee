"""What the parts of the check share: the binaries, the GPU, a scratch folder and a deadline."""

import importlib.util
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
    def __init__(self, binaries: list[Path], scratch: Path, ordinal: int) -> None:
        self.binaries, self.scratch, self.ordinal = binaries, scratch, ordinal
        self.gpu = self.replay_device = f"cuda:{ordinal}"
        self.driver = "libcuda.so.1"
        self.rehearses = False
        self.deadline = time.monotonic()
        self.libraries = [folder for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder]
        # A CUDA build needs cuBLAS and cuRAND. Where no toolkit has them, PyTorch's wheels do.
        wheels = importlib.util.find_spec("nvidia")
        for folder in (wheels.submodule_search_locations or []) if wheels else []:
            self.libraries += map(str, sorted(Path(folder).glob("*/lib")))

    def rehearse_on(self, stand_in: Path) -> None:
        self.rehearses, self.replay_device, self.driver = True, "cpu", str(stand_in / "libcuda.so.1")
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
        # Without a cache that it can write to, the driver would compile candle's kernels again for every run.
        cache = {
            "CUDA_CACHE_PATH": f"{tempfile.gettempdir()}/audit-cuda-cache-{os.getuid()}",
            "CUDA_CACHE_DISABLE": "0",
        }
        return os.environ | cache | {"LD_LIBRARY_PATH": ":".join(self.libraries)}

    def audit(self, binary: Path, device: str, *arguments: Word, under: tuple[Word, ...] = ()) -> Ran:
        """Relative paths are samples."""
        flags = ["--device", device, "--format", "json"]
        return self.run(*under, binary, *arguments, *flags, environment=self.environment())

    def pytorch(self, *arguments: Word) -> Ran:
        device = "cpu" if self.rehearses else self.gpu
        return self.run(sys.executable, ROOT / "tests/gpu/reference.py", device, *arguments)

    @cached_property
    def replayer(self) -> Path:
        """The binary that replays on the GPU. This first run also has the driver compile candle's kernels."""
        for binary in self.binaries:
            ran = self.audit(binary, self.replay_device, "replay", "tiny-llama", "--data", "train.jsonl")
            if "--features cuda" not in ran.stderr and ran.report:
                return binary
        raise RuntimeError("no binary was built with --features cuda")

    def plugin(self, source: str) -> Path:
        library = self.scratch / f"{Path(source).stem}.so"
        if not library.exists():
            flags = ["-shared", "-fPIC", "-I", str(ROOT / "core/sdk/include")]
            subprocess.run(["cc", *flags, str(ROOT / source), "-ldl", "-o", str(library)], check=True)
        return library
