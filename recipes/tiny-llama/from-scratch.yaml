# A small Llama from random weights, with Muon. The start and the connections' rates are the defaults for
# a model from scratch, spelled out.
model:
  config:
    model_type: llama
    hidden_size: 64
    intermediate_size: 192
    num_hidden_layers: 4
    num_attention_heads: 4
    tie_word_embeddings: true
  tokenizer: HuggingFaceTB/SmolLM2-135M
  mhc:
    enabled: true
    expansion_rate: 4
    stream_start: blocks
data:
  train: recipes/data/harbour-log-train.txt
  eval: recipes/data/harbour-log-test.txt
  max_length: 256
tune: full
# 0.5, 3.75 and 1.25 times the learning rate. Leave them out, and they follow it.
connection_lr: {phi: 4e-3, bias: 3e-2, alpha: 1e-2}
training:
  output_dir: out/from-scratch
  max_steps: 150
  per_device_train_batch_size: 4
  optim: muon
  learning_rate: 8e-3
  warmup_steps: 10
  weight_decay: 0.1
