"""Times `audit replay` beside PyTorch: three float32 steps on 2 x 128 tokens, whole processes, in turn.

python core/replay/benches/speed.py target/release/audit PATH/TO/SmolLM2-135M-Instruct
"""

import statistics
import sys
import tempfile
from pathlib import Path

from measure import Measured, measure, replay, write_rows

ROUNDS = 7
STEPS = 3


def main(audit: str, model: str) -> None:
    runs: dict[str, list[Measured]] = {"audit replay": [], "PyTorch": []}
    script = str(Path(__file__).with_name("pytorch_steps.py"))
    with tempfile.TemporaryDirectory() as folder:
        rows = write_rows(Path(folder, "rows.jsonl"), 2, 128)
        for _ in range(ROUNDS):
            runs["audit replay"].append(replay(audit, model, rows, STEPS, "dtype=float32 lr=3e-5 batch_size=2"))
            runs["PyTorch"].append(measure([sys.executable, script, model, str(rows), str(STEPS)]))
    for name, measured in runs.items():
        seconds, output = [run.seconds for run in measured], measured[0].output
        losses = output if name == "PyTorch" else [step["loss"] for step in output["baseline"]["steps"]]
        print(
            f"{name:13} {statistics.median(seconds):5.1f} s ({min(seconds):.1f} to {max(seconds):.1f})",
            f"{max(run.gibibytes for run in measured):.2f} GiB  losses",
            *(f"{loss:.4f}" for loss in losses),
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
