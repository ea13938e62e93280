# Llama 3 with 8B parameters, on 4B tokens in samples of 131,072, with Llama 3.1's rotary positions.
# Planned for 64 cards of 80 GB, and not run. Add --data-path, --tokenizer and --save.
preset: llama3-8b
seq_length: 131072
rope_scaling_type: llama3
rope_scaling_factor: 8
reset_attention_mask: true
train_iters: 1000
global_batch_size: 32
micro_batch_size: 1
context_parallel_size: 8
zero_stage: 3
precision: bf16
save_interval: 100
keep_last: 3
