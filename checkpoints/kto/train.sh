#!/bin/bash
deepspeed train_kto.py \
  --micro_train_batch_size 2 \
  --max_len 8 \
  --bf16 --learning_rate 5e-7
