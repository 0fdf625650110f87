# Designs that might add to grouped connections, at the ladder's smallest size and its rates, on the tuning text.
# It needs `--plugin benchmarks/leads.py`.
# The study ran with the start in blocks and the rates of `pretraining`, which are not the defaults.
model:
  config:
    model_type: qwen3
    vocab_size: 1024
    hidden_size: 128
    intermediate_size: 384
    num_hidden_layers: 4
    num_attention_heads: 4
    num_key_value_heads: 4
    head_dim: 32
    tie_word_embeddings: true
    attn_implementation: eager  # For short rows in bf16, the fastest on a CPU.
  mhc: {enabled: true}
data:
  train: out/study/books/train
  eval: out/study/books/tuning.txt
  max_length: 128
  pack: true
training:
  output_dir: out/study/books-leads
  max_steps: 800
  per_device_train_batch_size: 8
  per_device_eval_batch_size: 16
  optim: muon
  learning_rate: 8e-3
  warmup_steps: 50
  weight_decay: 0.1
  logging_steps: 50
  bf16: true
  use_cpu: true
compare:
  equal_time: true
  timed_steps: 40
  seeds: [7, 8, 9]
  methods:
    # As many parameters as with tables, half of them in a head of its own, which costs no arithmetic.
    larger plain:
      model.mhc.enabled: false
      model.config: {tie_word_embeddings: false, intermediate_size: 480}
      training.learning_rate: 4e-3
    grouped:
      model.mhc: {connection: grouped, stream_start: blocks}
      connection_lr: pretraining
    four streams:
      model.mhc: {connection: grouped, stream_start: blocks, expansion_rate: 4}
      connection_lr: pretraining
    tables:
      model.mhc: {connection: grouped, stream_start: blocks, boundary: tables}
      connection_lr: pretraining
    learned exit:
      model.mhc: {connection: with_exit, stream_start: blocks}
      connection_lr: {phi: 4e-3, bias: 3e-2, alpha: 1e-2, boundary: 1e-3}
    attention residuals:
      model.mhc.connection: attention_residual
      connection_lr: pretraining
      training.learning_rate: 4e-3
