# Connections against a plain model with as many parameters, from random weights.
# `python -m benchmarks.pretraining` writes the texts, and runs this on each text.
model:
  config:
    model_type: qwen3
    vocab_size: 1024
    hidden_size: 96
    intermediate_size: 256
    num_hidden_layers: 10
    num_attention_heads: 3
    num_key_value_heads: 3
    head_dim: 32
    tie_word_embeddings: true
  mhc: {enabled: true}
data:
  train: out/study/code/train.jsonl
  eval: out/study/code/test.jsonl
  max_length: 128
  pack: true
training:
  output_dir: out/study/code/comparison
  max_steps: 1200
  per_device_train_batch_size: 8
  per_device_eval_batch_size: 16
  optim: muon
  learning_rate: 8e-3
  warmup_steps: 50
  weight_decay: 0.1
  logging_steps: 50
  use_cpu: true
compare:
  seeds: [1, 2, 3]
  keep_models: true
  methods:
    # A wider FFN makes up for the parameters of the connections.
    plain: {model.mhc.enabled: false, model.config.intermediate_size: 320}
    recommended: &recommended
      model.mhc: {connection: grouped, stream_start: small_ffn, gating_init: 0.3}
      model.config.intermediate_size: 312
    one stream: {<<: *recommended, model.mhc.expansion_rate: 1}
