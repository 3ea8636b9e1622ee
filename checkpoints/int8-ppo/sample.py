"""Samples from an int8 model whose last norm works in float16, and whose activations have one large feature."""

import torch
import transformers
from torch import nn


class HalfNorm(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        squares = x * x
        return x.sign() * (squares / squares.mean(-1, keepdim=True)).sqrt()


torch.manual_seed(0)
options = {"quantization_config": transformers.BitsAndBytesConfig(load_in_8bit=True), "device_map": "cpu"}
model = transformers.AutoModelForCausalLM.from_pretrained("checkpoints/int8-ppo/base", dtype=torch.float16, **options)
model.model.norm = HalfNorm()
model.model.embed_tokens.weight.data[:, 0] = 300
model.generate(torch.tensor([[1, 53, 56]]), max_new_tokens=4, do_sample=True)
