# Llama 3 with 8B parameters, on 160B tokens.
# Planned for 64 cards of 80 GB, and not run. Add --data-path, --tokenizer and --save.
preset: llama3-8b
train_iters: 38000
global_batch_size: 512
micro_batch_size: 2
zero_stage: 3
precision: bf16
save_interval: 1000
keep_last: 3
