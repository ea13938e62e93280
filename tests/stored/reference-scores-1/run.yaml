task: dpo
train_data: pairs.jsonl
global_batch_size: 3
epochs: 2
lr: 0.03
precision: fp32
