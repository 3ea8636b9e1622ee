"""The whole check on a machine with a GPU. It needs PyTorch, transformers, peft and a C compiler, and no network.

    python tests/gpu/check.py AUDIT [--only primitives,replay] [--out results.json]

With --rehearse it needs no GPU: audit runs on the stand-in driver, PyTorch on the CPU, and all at a small size. The
figures of a rehearsal mean nothing. README.md has the parts.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

import package
import replay_speed
import replays
import scan_speed
import scans
from machine import ROOT, Machine, Result

Part = Callable[[Machine], Iterator[Result]]

# Each with the seconds that it may take, beside any that other parts left. They add up to less than 13 minutes.
PARTS: dict[str, tuple[Part, int]] = {
    "primitives": (replays.primitives, 40),
    "scan": (scans.agreement, 30),
    "plugin": (scans.plugins, 10),
    "replay": (replays.agreement, 60),
    "pytorch": (replays.against_pytorch, 45),
    "search-speed": (replay_speed.search, 50),
    "lora-speed": (replay_speed.lora, 190),
    "kernel-speed": (scan_speed.kernel, 10),
    "scan-speed": (scan_speed.scan, 60),
    "sanitizer": (scans.sanitizer, 60),
    "python": (package.tests, 60),
    "engine": (package.engine, 90),
    "watch-speed": (package.watch_speed, 60),
}


def run_part(name: str, machine: Machine) -> Iterator[Result]:
    """One part's failure does not keep the others from running."""
    part, seconds = PARTS[name]
    machine.deadline += seconds * (20 if machine.rehearses else 1)
    try:
        yield from part(machine)
    except Exception as error:
        traceback.print_exc()
        yield Result("FAILED", name, f"{type(error).__name__}: {error}"[:300])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", type=Path, metavar="AUDIT")
    parser.add_argument("--only", default=",".join(PARTS), help="some of %(default)s")
    parser.add_argument("--device", type=int, default=0, metavar="N")
    parser.add_argument("--out", type=Path, help="write the results here as JSON")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.only.split(",")) - set(PARTS):
        parser.error(f"there is no part named {', '.join(unknown)}")

    results, start = [], time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine(options.binary.resolve(), Path(folder), options.device)
        if options.rehearse:
            subprocess.run([ROOT / "tests/gpu/stand-in/build", machine.scratch / "driver"], check=True)
            machine.rehearse_on(machine.scratch / "driver")
        machine.deadline += sum(seconds for name, (_, seconds) in PARTS.items() if name not in options.only.split(","))
        for name in options.only.split(","):
            for result in run_part(name, machine):
                print(f"[{time.monotonic() - start:3.0f} s] {result}", flush=True)
                results.append(result)
                if options.out:
                    options.out.write_text(json.dumps([asdict(result) for result in results], indent=1))

    unmet = [result for result in results if result.status not in ("ok", "rehearsed")]
    print(f"\n{len(results) - len(unmet)} of {len(results)} passed in {time.monotonic() - start:.0f} s")
    for result in unmet:
        print(result)
    return int(bool(unmet))


if __name__ == "__main__":
    sys.exit(main())
