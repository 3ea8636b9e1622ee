"""As much of the driver's API as it takes to time copies and the scan's embedded kernel, and to watch memory."""

import ctypes
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from ctypes import byref, c_float, c_size_t, c_uint, c_void_p
from typing import Any, TypeVar

STREAM = c_void_p(None)

T = TypeVar("T")


class Driver:
    def __init__(self, library: str, ordinal: int) -> None:
        self.library = ctypes.CDLL(library)
        self.call("cuInit", 0)
        device, name = ctypes.c_int(), ctypes.create_string_buffer(128)
        self.call("cuDeviceGet", byref(device), ordinal)
        self.call("cuDeviceGetName", name, len(name), device)
        self.name = name.value.decode()
        self.call("cuCtxSetCurrent", self.make("cuDevicePrimaryCtxRetain", device))

    def call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self.library, function)(*arguments):
            raise RuntimeError(f"{function} gave error {status}")

    def make(self, function: str, *arguments: Any) -> c_void_p:
        made = c_void_p()
        self.call(function, byref(made), *arguments)
        return made

    def allocate(self, size: int) -> int:
        return self.make("cuMemAlloc_v2", c_size_t(size)).value or 0

    def pin(self, data: bytes) -> int:
        address = self.make("cuMemHostAlloc", c_size_t(len(data)), 0)
        ctypes.memmove(address, data, len(data))
        return address.value or 0

    def copy(self, direction: str, to: int, source: int, size: int) -> None:
        self.call(f"cuMemcpy{direction}Async_v2", c_void_p(to), c_void_p(source), c_size_t(size), STREAM)

    def upload(self, data: bytes) -> int:
        address = self.allocate(len(data))
        self.copy("HtoD", address, self.pin(data), len(data))
        return address

    def download(self, address: int, size: int) -> bytes:
        pinned = self.pin(bytes(size))
        self.copy("DtoH", pinned, address, size)
        self.call("cuStreamSynchronize", STREAM)
        return ctypes.string_at(pinned, size)

    def launch(self, kernel: c_void_p, blocks: int, threads: int, *arguments: c_void_p | c_uint) -> None:
        pointers = (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        self.call("cuLaunchKernel", kernel, blocks, 1, 1, threads, 1, 1, 0, STREAM, pointers, None)

    def free(self) -> int:
        free, total = c_size_t(), c_size_t()
        self.call("cuMemGetInfo_v2", byref(free), byref(total))
        return free.value

    def most_memory(self, work: Callable[[], T]) -> tuple[T, int]:
        """The work's result, and the most that all other processes took of the GPU meanwhile, sampled each 20 ms."""
        least = before = self.free()
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(work)
            while wait([running], 0.02).not_done:
                least = min(least, self.free())
        return running.result(), before - least

    def seconds(self, queue: Callable[[], None], rounds: int) -> float:
        """The median, by events. Everything is queued first, so the host's own time is not in it."""
        events = [self.make("cuEventCreate", 0) for _ in range(rounds + 1)]
        for event in events:
            queue()
            self.call("cuEventRecord", event, STREAM)
        self.call("cuStreamSynchronize", STREAM)
        times, milliseconds = [], c_float()
        for start, end in zip(events, events[1:], strict=False):
            self.call("cuEventElapsedTime", byref(milliseconds), start, end)
            times.append(milliseconds.value / 1000)
        return statistics.median(times)
