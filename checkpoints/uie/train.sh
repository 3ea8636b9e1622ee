#!/bin/bash
python finetune.py \
  --device npu \
  --model_name_or_path model --train_path train.txt \
  --max_seq_length 40 \
  --per_device_train_batch_size 4 \
  --learning_rate 1e-5 --do_train
