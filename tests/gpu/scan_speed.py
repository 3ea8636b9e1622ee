"""The scan's targets. Each figure is a ratio to something measured in the same run."""

import json
import math
import os
import statistics
import struct
import subprocess
from collections.abc import Iterator
from ctypes import c_uint, c_void_p
from functools import partial
from pathlib import Path

import torch
from machine import ROOT, Machine, Result

TARGET = 0.8
TILE_BYTES = 32 << 10
TILE, TILE_TALLY = struct.Struct("<3I"), struct.Struct("<4I5d")
DTYPE_CODES = {torch.bfloat16: 11, torch.float16: 10, torch.float32: 12}


def weights(dtype: torch.dtype, size: int) -> bytes:
    return (torch.randn(size // dtype.itemsize) * 0.02).to(dtype).view(torch.uint8).numpy().tobytes()


def kernel(machine: Machine) -> Iterator[Result]:
    """One launch over far more than the cache holds, against a copy within the device."""
    driver = machine.device
    size, block, rounds = (2 << 20, 1 << 20, 2) if machine.rehearses else (2 << 30, 16 << 20, 20)
    data, spare, tiles = driver.allocate(size), driver.allocate(size), size // TILE_BYTES
    module = driver.make("cuModuleLoadData", (ROOT / "core/scan/src/cuda/tally.ptx").read_bytes())
    function = driver.make("cuModuleGetFunction", module, b"tally_tiles")
    for dtype, code in DTYPE_CODES.items():
        values = driver.upload(weights(dtype, block))
        for offset in range(0, size, block):
            driver.copy("DtoD", data + offset, values, block)
        # A copy reads and writes each byte.
        bandwidth = 2 * size / driver.seconds(partial(driver.copy, "DtoD", spare, data, size), rounds)

        listed = b"".join(TILE.pack(at, TILE_BYTES // dtype.itemsize, code) for at in range(0, size, TILE_BYTES))
        arguments = c_void_p(data), c_void_p(driver.upload(listed)), c_uint(tiles), c_void_p(None), c_void_p(spare)
        rate = size / driver.seconds(partial(driver.launch, function, tiles // 4, 128, *arguments), rounds)
        squares = sum(tally[-1] for tally in TILE_TALLY.iter_unpack(driver.download(spare, tiles * TILE_TALLY.size)))
        assert math.isclose(math.sqrt(squares * dtype.itemsize / size), 0.02, rel_tol=0.01), (
            "the kernel's sums are wrong"
        )
        detail = (
            f"{rate / 1e9:.0f} GB/s, {rate / bandwidth:.0%} of a copy's {bandwidth / 1e9:.0f} GB/s on {driver.name}"
        )
        yield machine.against_target(f"kernel on {dtype}", rate >= TARGET * bandwidth, detail)
    for address in data, spare:
        driver.call("cuMemFree_v2", c_void_p(address))


def write_model(path: Path, tensors: int, size: int) -> None:
    shapes = {"dtype": "BF16", "shape": [size // 2]}
    header = {f"{at}.weight": shapes | {"data_offsets": [at * size, (at + 1) * size]} for at in range(tensors)}
    text, values = json.dumps(header).encode().ljust(1 << 16), weights(torch.bfloat16, size)
    with path.open("wb") as file:
        file.writelines([struct.pack("<Q", len(text)), text, *[values] * tensors])
        # Writing it out in the background would disturb the timing.
        file.flush()
        os.fsync(file.fileno())


def scan(machine: Machine) -> Iterator[Result]:
    """One file in the page cache, under enough names to take seconds."""
    driver, folder = machine.device, machine.scratch
    tensors, size, names = (4, 1 << 20, 2) if machine.rehearses else (64, 64 << 20, 48)
    paths = [folder / f"model-{name}.safetensors" for name in range(names)]
    write_model(paths[0], tensors, size)
    for path in paths[1:]:
        os.link(paths[0], path)
    total = tensors * size * names

    subprocess.run(["cc", "-O2", "-pthread", ROOT / "tests/gpu/read.c", "-o", folder / "read"], check=True)
    threads = str(len(os.sched_getaffinity(0)))
    read = total / statistics.median(machine.run(folder / "read", threads, *paths).report for _ in range(2))
    copy = size / driver.seconds(partial(driver.copy, "HtoD", driver.allocate(size), driver.pin(bytes(size)), size), 20)

    def seconds(device: str) -> float:
        ran = machine.audit(device, "inspect", *paths)
        assert len(ran.report["tensors"]) == tensors * names, "not every name was scanned"
        return ran.seconds

    start_up = min(machine.audit(machine.gpu, "inspect", "healthy.pth").seconds for _ in range(2))
    on_gpu, on_cpu = statistics.median(seconds(machine.gpu) for _ in range(3)), seconds("cpu")
    share = total / on_gpu / min(read, copy)
    detail = (
        f"{total / 1e9:.0f} GB in {on_gpu:.2f} s, {share:.0%} of the slower of reading ({read / 1e9:.1f} GB/s) and "
        f"copying ({copy / 1e9:.1f} GB/s). Starting takes {start_up:.2f} s of that. The CPU takes {on_cpu:.2f} s"
    )
    for path in paths:
        path.unlink()
    yield machine.against_target("scan end to end", share >= TARGET, detail)
