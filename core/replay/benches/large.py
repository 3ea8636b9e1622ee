"""Measures a LoRA step on 64 tokens of a bfloat16 Llama with the shapes of a 7B model.

    python core/replay/benches/large.py target/release/audit FOLDER

Writes 13.5 GB of random weights to FOLDER, unless they are there already. Needs only the standard library.
"""

import json
import math
import random
import struct
import sys
from pathlib import Path
from typing import Any

from measure import replay, write_rows

HIDDEN, INNER, LAYERS, VOCABULARY = 4096, 11008, 32, 32000
CONFIG = {
    "model_type": "llama",
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 32,
    "vocab_size": VOCABULARY,
}
# A prime, so that repeating this many values never repeats a row.
POOL = 1_000_003
Shapes = dict[str, list[int]]


def shapes() -> Shapes:
    layer = {f"self_attn.{name}_proj": [HIDDEN, HIDDEN] for name in "qkvo"}
    layer |= {"mlp.gate_proj": [INNER, HIDDEN], "mlp.up_proj": [INNER, HIDDEN], "mlp.down_proj": [HIDDEN, INNER]}
    layer |= {"input_layernorm": [HIDDEN], "post_attention_layernorm": [HIDDEN]}
    return whole_model(layer, LAYERS, [VOCABULARY, HIDDEN])


def whole_model(layer: Shapes, layers: int, table: list[int]) -> Shapes:
    modules = {"model.embed_tokens": table, "model.norm": table[1:], "lm_head": table}
    modules |= {f"model.layers.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    return {f"{name}.weight": shape for name, shape in modules.items()}


def bfloat16(value: float) -> bytes:
    return struct.pack("<f", value)[2:]


def write_weights(path: Path, tensors: Shapes) -> None:
    generator = random.Random(0)
    pool = b"".join(bfloat16(generator.gauss(0, 0.02)) for _ in range(POOL))
    header, end = {}, 0
    for name, shape in tensors.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for shape in tensors.values():
            turn = 2 * generator.randrange(POOL)
            values = bfloat16(1) * HIDDEN if len(shape) == 1 else pool[turn:] + pool[:turn]
            for left in range(2 * math.prod(shape), 0, -len(values)):
                file.write(values[:left])


def measure_lora(audit: str, place: str, config: dict[str, Any], tensors: Shapes) -> None:
    folder = Path(place)
    folder.mkdir(exist_ok=True)
    if not (folder / "config.json").exists():
        write_weights(folder / "model.safetensors", tensors)
        (folder / "config.json").write_text(json.dumps(config))
    rows = write_rows(folder / "rows.jsonl", 1, 64)
    run = replay(audit, place, rows, 1, "lora_r=16 lora_alpha=32 lora_targets=all-linear lr=1e-4")
    baseline = run.output["baseline"]
    before, after = baseline["steps"][0]["loss"], baseline["loss_after"]
    print(f"{run.seconds:.0f} s, {run.gibibytes:.2f} GiB, loss {before}, then {after}")


if __name__ == "__main__":
    measure_lora(sys.argv[1], sys.argv[2], CONFIG, shapes())
