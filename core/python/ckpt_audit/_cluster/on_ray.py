"""The script that the binary starts to scan parts on a running Ray cluster. Each part is one task.

It writes a line for each part to a file or, if it fails, the cause.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

_RETRIES = 3


def scan(binary: bytes, arguments: list[str], variables: dict[str, str]) -> str:
    """On a worker, which need not have `audit`."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "audit")
        path.write_bytes(binary)
        path.chmod(0o700)
        ran = subprocess.run([path, *arguments], env=os.environ | variables, capture_output=True, text=True)
    if ran.returncode != 0:
        cause = ran.stderr.strip().removeprefix("audit: ") or f"it ended with status {ran.returncode}"
        raise RuntimeError(f"{arguments[0].replace('--part=', 'part ')} failed {_RETRIES + 1} times: {cause}")
    return ran.stdout.strip()


def scan_all(binary: str, workers: int, variables: list[str], arguments: list[str]) -> list[str]:
    try:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
    except ModuleNotFoundError:
        raise RuntimeError(f"{sys.executable} has no ray; name the cluster's Python with --python") from None

    # With no address Ray would start a cluster of its own.
    ray.init(address=os.environ.get("RAY_ADDRESS") or "auto", log_to_driver=False, logging_level="ERROR")
    alive = [node for node in ray.nodes() if node["Alive"]]
    nodes = [node["NodeID"] for node in alive if node["Resources"].get("CPU")] or [node["NodeID"] for node in alive]
    count, shipped = workers or len(nodes), ray.put(Path(binary).read_bytes())
    given = {name: os.environ[name] for name in variables}
    # It asks for no processor, since the job that waits for this gate may hold them all.
    task = ray.remote(num_cpus=0, max_retries=_RETRIES, retry_exceptions=True)(scan)
    parts = [
        task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(nodes[index % len(nodes)], soft=True)).remote(
            shipped, [f"--part={index}/{count}", *arguments], given
        )
        for index in range(count)
    ]
    return list(ray.get(parts))


if __name__ == "__main__":
    _, binary, replies, workers, variables, *arguments = sys.argv
    try:
        lines = scan_all(binary, int(workers), [name for name in variables.split(",") if name], arguments)
    except Exception as error:
        Path(replies).write_text(" ".join(str(getattr(error, "cause", None) or error).split()))
        sys.exit(1)
    Path(replies).write_text("\n".join(lines))
