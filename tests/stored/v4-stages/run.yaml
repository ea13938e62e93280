data_path: counting_text_document
split: 8,1,1
num_layers: 1
hidden_size: 8
num_attention_heads: 2
ffn_hidden_size: 8
use_rotary_position_embeddings: true
seq_length: 8
global_batch_size: 4
train_iters: 8
lr: 0.01
precision: fp32
log_interval: 1
eval_interval: 4
stages:
  - iteration: 2
    seq_length: 12
    data_path: [1, counting_text_document, 1, again_text_document]
  - iteration: 3
    data_path: again_text_document
  - iteration: 6
    data_path: counting_text_document
    seq_length: 16
