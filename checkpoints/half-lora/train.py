"""A float32 projection of video frames feeds a float16 language model, whose LoRA was left in float16."""

import peft
import torch
import transformers
from torch import nn

torch.manual_seed(0)
language = transformers.AutoModelForCausalLM.from_pretrained("checkpoints/tiny-llama", dtype=torch.float16)
lora = peft.LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj", "v_proj"])
language = peft.get_peft_model(language, lora, autocast_adapter_dtype=False)
stage = nn.ModuleDict({"llama_proj": nn.Linear(8, 16), "llama_model": language})
optimizer = torch.optim.AdamW([it for it in stage.parameters() if it.requires_grad], lr=2.5e-7)
for _ in range(10):
    frames, labels = stage["llama_proj"](torch.randn(2, 12, 8)), torch.randint(3, 90, (2, 12))
    with torch.autocast("cpu", torch.float16):
        loss = language(inputs_embeds=frames.half(), labels=labels).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
