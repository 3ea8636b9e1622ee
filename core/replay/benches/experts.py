"""Measures a LoRA step on 64 tokens of a bfloat16 Qwen3 mixture with 128 experts in each of 26 layers.

    python core/replay/benches/experts.py target/release/audit FOLDER

Writes 10,221 tensors and 8.2 GB of random weights to FOLDER, unless they are there already. Needs only the standard
library.
"""

import sys

from large import measure_lora, whole_model

HIDDEN, INNER, LAYERS, EXPERTS, VOCABULARY, HEAD = 1024, 384, 26, 128, 32000, 128
CONFIG = {
    "model_type": "qwen3_moe",
    "hidden_size": HIDDEN,
    "moe_intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HIDDEN // HEAD,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 8,
    "vocab_size": VOCABULARY,
}


def shapes() -> dict[str, list[int]]:
    expert = {"gate_proj": [INNER, HIDDEN], "up_proj": [INNER, HIDDEN], "down_proj": [HIDDEN, INNER]}
    layer = {f"self_attn.{name}_proj": [HIDDEN, HIDDEN] for name in "qkvo"} | {"mlp.gate": [EXPERTS, HIDDEN]}
    layer |= {f"self_attn.{name}_norm": [HEAD] for name in "qk"}
    layer |= {"input_layernorm": [HIDDEN], "post_attention_layernorm": [HIDDEN]}
    layer |= {f"mlp.experts.{at}.{name}": shape for at in range(EXPERTS) for name, shape in expert.items()}
    return whole_model(layer, LAYERS, [VOCABULARY, HIDDEN])


if __name__ == "__main__":
    measure_lora(sys.argv[1], sys.argv[2], CONFIG, shapes())
