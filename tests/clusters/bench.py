"""Measures a scan of a bucket against a bare download, and the join of a sparse save against its bytes and tensors.

.ci/install clusters && target/tools/clusters/bin/python tests/clusters/bench.py [store] [join]
"""

import contextlib
import http.client
import os
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from conftest import AUDIT, ROOT, minio, write_sparse

ROUNDS = 5
RANGE = 8 << 20
PARTS = 64


def measure(*arguments, env=None):
    """Seconds, and MiB at the peak. A child of this process would be charged with its memory."""
    start = time.perf_counter()
    command = ["/usr/bin/time", "--format=%M", AUDIT, *arguments]
    ran = subprocess.run(command, env=env, check=True, capture_output=True, text=True)
    return time.perf_counter() - start, int(ran.stderr) >> 10


def download(url, size, connections):
    """Ranged requests on connections that stay open, into buffers that are thrown away."""
    url, starts = urllib.parse.urlsplit(url), iter(range(0, size, RANGE))

    def fetch(_):
        buffer = bytearray(1 << 20)
        with contextlib.closing(http.client.HTTPConnection(url.netloc)) as connection:
            for start in starts:
                connection.request(
                    "GET", f"{url.path}?{url.query}", headers={"Range": f"bytes={start}-{start + RANGE - 1}"}
                )
                reply = connection.getresponse()
                assert reply.status == 206
                while reply.readinto(buffer):
                    pass

    start = time.perf_counter()
    with ThreadPoolExecutor(connections) as pool:
        list(pool.map(fetch, range(connections)))
    return time.perf_counter() - start


def bench_store(folder):
    path = folder / "model.safetensors"
    write_sparse(path, 64, 1 << 25)
    size = path.stat().st_size
    # Random bfloat16 values that are all finite and none of them zero.
    values = bytearray(os.urandom(RANGE))
    values[1::2] = values[1::2].translate(bytes(byte & 0x81 | 0x3C for byte in range(256)))
    with open(path, "r+b") as file:
        file.seek(size % RANGE)
        file.writelines([values] * (size // RANGE))
    with minio(folder) as store:
        store.client.upload_file(str(path), "runs", path.name)
        path.unlink()
        os.sync()
        url = store.client.generate_presigned_url("get_object", {"Bucket": "runs", "Key": path.name})
        rounds = [
            [*(download(url, size, it) for it in (4, 8, 32)), *measure(f"s3://runs/{path.name}", env=store.env)]
            for _ in range(ROUNDS)
        ]
    *bare, scan, memory = map(statistics.median, zip(*rounds, strict=True))
    print(f"4 GiB in MinIO: bare {min(bare):.2f} s; audit {scan:.2f} s, {min(bare) / scan:.0%} of that; {memory} MiB")


def bench_join(folder):
    for tensors, elements in [(1024, 1 << 19), (1024, 1 << 24), (1024, 1 << 29), (32768, 1 << 14)]:
        path, parts = folder / "model.safetensors", folder / f"parts-{tensors}-{elements}"
        write_sparse(path, tensors, elements)
        scans = [measure(path, f"--part={part}/{PARTS}", "--parts", parts)[0] for part in range(PARTS)]
        seconds, memory = map(
            statistics.median, zip(*(measure(path, "--parts", parts) for _ in range(ROUNDS)), strict=True)
        )
        kept = sum(part.stat().st_size for part in parts.iterdir()) >> 10
        print(f"{tensors * elements >> 29} GiB in {tensors} tensors: a part {statistics.median(scans):.2f} s", end="")
        print(f"; the parts hold {kept} KiB; the join {seconds:.3f} s and {memory} MiB", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or ["store", "join"]:
        with tempfile.TemporaryDirectory(dir=ROOT / "target") as folder:
            {"store": bench_store, "join": bench_join}[name](Path(folder))
