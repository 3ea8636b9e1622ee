"""Writes `model.gguf` with llama.cpp's Python package, and `gguf.safetensors` with the scales that it dequantizes by.

pip install gguf safetensors && python make_gguf.py
"""

from pathlib import Path

import gguf
import numpy
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import save_file

HERE = Path(__file__).parent
NAMES = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ1_S IQ4_NL IQ4_XS"
NAMES += " TQ1_0 TQ2_0"


def scale_places(kind: Type, block: numpy.ndarray) -> list[int]:
    """The pairs of bytes at which a float16 NaN spoils the whole block."""

    def spoils(at: int) -> bool:
        changed = block.copy()
        changed[at : at + 2] = [0, 0x7E]
        return bool(numpy.isnan(gguf.dequantize(changed, kind)).all())

    return [at for at in range(0, len(block), 2) if spoils(at)]


if __name__ == "__main__":
    random = numpy.random.default_rng(0)
    writer = gguf.GGUFWriter(HERE / "model.gguf", "llama")
    writer.add_token_list([str(token) for token in range(1025)])
    expected = {"output_norm.weight": random.normal(1, 0.1, 8).astype("float32")}
    expected["token_embd.weight"] = random.normal(0, 0.1, (3, 8)).astype("float16")
    for name, values in expected.items():
        writer.add_tensor(name, values)
    for layer, kind in enumerate(Type[name] for name in NAMES.split()):
        blocks = random.integers(1, 0x30, (2, 2, gguf.GGML_QUANT_SIZES[kind][1]), "uint8")
        name = f"blk.{layer}.ffn_up.weight"
        writer.add_tensor(name, blocks.reshape(2, -1), raw_dtype=kind)
        for part, at in zip(("scale", "min"), scale_places(kind, blocks[0, 0]), strict=False):
            expected[f"{name}/{part}"] = blocks[..., at : at + 2].copy().view("float16")[..., 0]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    save_file(expected, HERE / "gguf.safetensors")
