"""Scans and plugins: the GPU against the CPU, and under compute-sanitizer."""

import math
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import torch
from machine import SAMPLES, Machine, Result, Word, judged

EXAMPLE = "plugins/examples/gpu-outliers/outliers.c"
CHUNKS = "tests/gpu/chunks.c"
FLOATS = "float16 bfloat16 float32 float64 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"
SCALES = [1e-320, 1e-200, 1e-42, 1e-20, 1e-6, 1e4, 1e19, 1e37, 1e200, 1e307]
TILE_BYTES = 32 << 10


def awkward_tensors(dtype: torch.dtype) -> dict[str, torch.Tensor]:
    a_load, a_tile = 16 // dtype.itemsize, TILE_BYTES // dtype.itemsize
    values = torch.randn(2 * a_tile, dtype=torch.float64)
    values[3::11] = 0
    plain = values.to(dtype)
    lengths = [0, 1, a_load - 1, a_load + 1, 129 * a_load - 1, a_tile + 1]
    tensors = {f"{first}+{length}": plain[first : first + length] for first in range(a_load) for length in lengths}
    tensors |= {f"times {scale}": (values[:3001] * scale).to(dtype) for scale in SCALES}
    for odd in [math.nan, math.inf, -math.inf]:
        planted = values.index_fill(0, torch.tensor(a_tile + 1), odd).to(dtype)
        tensors |= {f"{odd} first": planted[a_tile + 1 :], f"{odd} last": planted[: a_tile + 2], f"{odd}": planted}
    tensors["any bits"] = torch.randint(256, (3 * TILE_BYTES,), dtype=torch.uint8).view(dtype)
    tensors["strided"] = values.to(dtype).view(64, -1)[:, 1::3]
    return tensors


@cache
def awkward_file(machine: Machine) -> Path:
    """Every float dtype at each alignment, and a tensor long enough to keep every reader's buffers turning."""
    torch.manual_seed(0)
    tensors: dict[str, Any] = {name: awkward_tensors(getattr(torch, name)) for name in FLOATS.split()}
    tensors["integers"] = [torch.arange(-99, 99).to(dtype) for dtype in (torch.int8, torch.bool, torch.int64)]
    tensors["long"] = torch.randn(5_000_001 if machine.rehearses else 80_000_001)
    torch.save(tensors, path := machine.scratch / "awkward.pth")
    return path


@cache
def outliers_file(machine: Machine) -> tuple[Path, dict[str, int]]:
    """With the number of outliers in each tensor that has some."""
    torch.manual_seed(0)
    weights = {"a.weight": torch.randn(700, 5003), "b.weight": torch.randn(9, 9), "c.weight": torch.randn(99, 999)}
    weights["a.weight"][::3, 17], weights["c.weight"][-1, -5:] = 60, -70
    weights["c.weight"] = weights["c.weight"].bfloat16().t()
    torch.save(weights, path := machine.scratch / "outliers.pth")
    return path, {"a.weight": 234, "c.weight": 5}


def differences(on_gpu: Any, on_cpu: Any) -> Iterator[str]:
    for got, wanted in zip(on_gpu["tensors"], on_cpu["tensors"], strict=True):
        for key in [key for key in wanted if got[key] != wanted[key]]:
            is_sum = key in ("mean", "rms") and None not in (got[key], wanted[key])
            if not (is_sum and abs(got[key] - wanted[key]) <= 1e-5 * wanted["rms"]):
                yield f"{wanted['name']} has {key} {got[key]}, not {wanted[key]}"


def agreement(machine: Machine) -> Iterator[Result]:
    for path in [SAMPLES, awkward_file(machine)]:
        on_gpu, on_cpu = (machine.audit(on, "inspect", path).report for on in (machine.gpu, "cpu"))
        faults = list(differences(on_gpu, on_cpu)) + [f"it ran on {on_gpu['device']}"] * (on_gpu["device"] == "cpu")
        yield judged(f"scan of {path.name}", faults, f"{len(on_cpu['tensors'])} tensors as on the CPU")
    again = machine.audit(machine.gpu, "inspect", path).report
    yield judged("a second scan", ["it differs from the first"] * (again != on_gpu), "the same bits")


def plugins(machine: Machine) -> Iterator[Result]:
    path, wanted = outliers_file(machine)
    report = machine.audit(machine.gpu, path, "--no-builtin", "--plugin", machine.plugin(EXAMPLE)).report
    found = {finding["tensors"][0]: finding["evidence"]["outliers"] for finding in report["findings"]}
    yield judged("example plugin", [f"it counts {found}, not {wanted}"] * (found != wanted), f"it counts {found}")
    report = machine.audit(machine.gpu, path, "--no-builtin", "--plugin", machine.plugin(CHUNKS)).report
    said = [skipped["reason"] for skipped in report["skipped"] if skipped["rule"] == "chunks"]
    yield judged("chunks on the device", ["the plugin did not run"] * (not said), "".join(said))


def sanitizer(machine: Machine) -> Iterator[Result]:
    program = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    if not program and not machine.rehearses:
        yield Result("NOT RUN", "compute-sanitizer", "it is not on the PATH")
        return
    scan: list[Word] = [awkward_file(machine), outliers_file(machine)[0], "--plugin", machine.plugin(EXAMPLE)]
    # Its self-test runs every kernel.
    replay: list[Word] = ["replay", "lora-run", "--base", "tiny-llama", "--data", "train.jsonl"]

    def check(tool: str, arguments: list[Word]) -> Result:
        name, log = f"{tool} on {'replay' if arguments is replay else 'a scan and the example'}", machine.scratch / tool
        log = log.with_suffix(f".{len(arguments)}.log")
        if machine.rehearses:
            return Result("rehearsed", name, f"it ran on {machine.audit(machine.gpu, *arguments).report['device']}")
        flags = ["--tool", tool, "--log-file", str(log), "--target-processes", "all", "--error-exitcode", "99"]
        ran = machine.audit(machine.gpu, *arguments, under=(str(program), *flags))
        said = log.read_text().strip() if log.exists() else ran.stderr
        if "Device not supported" in said:
            return Result("NOT RUN", name, "compute-sanitizer does not support this device")
        is_clean = ran.code in (0, 1) and any(summary in said for summary in ("ERROR SUMMARY: 0 errors", "0 hazards"))
        return judged(name, [f"exit {ran.code}: {said[:1500]} {ran.stderr[-500:]}"] * (not is_clean), "no errors")

    # The scan uses no shared memory, which is all that racecheck looks at.
    runs = [(tool, scan) for tool in ("memcheck", "initcheck", "synccheck")]
    runs += [(tool, replay) for tool in ("memcheck", "racecheck", "synccheck")]
    with ThreadPoolExecutor() as pool:
        yield from pool.map(check, *zip(*runs, strict=True))
