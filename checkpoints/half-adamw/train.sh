#!/bin/bash
LR=3e-5
python train.py \
  --torch_dtype float16 \
  --optim adamw_torch \
  --learning_rate $LR \
  --per_device_train_batch_size 4
