# A mixture of 8 experts in Mixtral's sizes: 47B parameters, of which a token uses 13B, on 260B tokens.
# Planned for 128 cards of 80 GB, and not run. Add --data-path, --tokenizer and --save.
preset: llama2-7b
num_key_value_heads: 8
ffn_hidden_size: 14336
num_experts: 8
topk: 2
train_iters: 62000
global_batch_size: 1024
micro_batch_size: 1
pipeline_model_parallel_size: 2
num_layers_per_virtual_pipeline_stage: 4
expert_parallel_size: 8
zero_stage: 1
precision: bf16
save_interval: 1000
keep_last: 3
