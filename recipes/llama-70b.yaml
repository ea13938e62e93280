# Llama 3 with 70B parameters, on 1.4T tokens.
# Planned for 512 cards of 80 GB, and not run. Add --data-path, --tokenizer and --save.
preset: llama3-70b
train_iters: 334000
global_batch_size: 512
micro_batch_size: 1
tensor_model_parallel_size: 2
recompute_granularity: selective
zero_stage: 3
precision: bf16
save_interval: 1000
keep_last: 3
