"""Writes quantized/ with real bitsandbytes: tiny-llama in each layout, and what lora-run's next step is on each.

pip install torch transformers peft accelerate bitsandbytes
python checkpoints/make_quantized.py
"""

import json
import os
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

LAYOUTS: dict[str, dict[str, Any]] = {
    "int8": {"load_in_8bit": True},
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": "float32"},
}


def step(name: str, options: dict[str, Any]) -> dict[str, float]:
    base = AutoModelForCausalLM.from_pretrained("tiny-llama", quantization_config=BitsAndBytesConfig(**options))
    base.save_pretrained(f"quantized/{name}")
    Path(f"quantized/{name}/generation_config.json").unlink()
    model = PeftModel.from_pretrained(base, "lora-run", is_trainable=True).train()
    row = json.loads(Path("train.jsonl").read_text().splitlines()[0])
    loss = model(**{key: torch.tensor([ids]) for key, ids in row.items()}).loss
    loss.backward()
    return {"loss": loss.item(), "grad_norm": torch.nn.utils.clip_grad_norm_(model.parameters(), torch.inf).item()}


if __name__ == "__main__":
    os.chdir(Path(__file__).parent)
    expected = {name: step(name, options) for name, options in LAYOUTS.items()}
    Path("quantized/expected.json").write_text(json.dumps(expected, indent=2) + "\n")
