"""Shows at which rates a model's baseline diverges: 1 and 6 float32 steps, whole and with a LoRA.

python core/replay/benches/rates.py target/release/audit PATH/TO/MODEL ROWS.jsonl [KEY=VALUE]...
"""

import sys
from pathlib import Path

from measure import replay

RATES = {"": ["1e-4", "3e-4", "1e-3"], "lora_r=16 lora_alpha=32 lora_targets=all-linear": ["1e-3", "3e-3"]}


def main(audit: str, model: str, rows: str, *more: str) -> None:
    for adapter, rates in RATES.items():
        for rate in rates:
            settings = " ".join([f"dtype=float32 batch_size=2 lr={rate}", adapter, *more])
            runs = [replay(audit, model, Path(rows), steps, settings).output for steps in (1, 6)]
            print("LoRA " if adapter else "whole", rate, *(run["baseline"]["divergence"] or "holds" for run in runs))


if __name__ == "__main__":
    main(*sys.argv[1:])
