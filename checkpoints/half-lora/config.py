model = {"use_lora": True, "lora_r": 4, "lora_alpha": 8}
optimizer = {"opt": "adamW", "lr": 2.5e-7, "weight_decay": 0.02}
fp16 = False
