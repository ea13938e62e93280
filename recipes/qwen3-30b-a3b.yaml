# Qwen3-30B-A3B: 128 experts in each layer, of which a token uses 8, on 260B tokens.
# Planned for 64 cards of 80 GB, and not run. Add --data-path, --tokenizer and --save.
preset: qwen3-30b-a3b
train_iters: 62000
micro_batch_size: 2
expert_parallel_size: 8
recompute_granularity: selective
zero_stage: 1
precision: bf16
save_interval: 1000
keep_last: 3
