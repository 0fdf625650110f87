# Do fast rates stop a model from learning to copy because they close attention's write gate?
# This needs `--plugin benchmarks/held_gates.py`, and the text that `python -m benchmarks.pretraining` writes.
model:
  config:
    model_type: qwen3
    vocab_size: 1024
    hidden_size: 128
    intermediate_size: 256
    num_hidden_layers: 4
    num_attention_heads: 4
    num_key_value_heads: 4
    head_dim: 32
    tie_word_embeddings: true
    attn_implementation: eager  # It is the fastest on a CPU, for short rows in bf16.
  mhc: {enabled: true}
data:
  train: out/study/code/train.jsonl
  eval: out/study/code/test.jsonl
  max_length: 128
  pack: true
training:
  output_dir: out/study/code/write-gates
  max_steps: 1500
  per_device_train_batch_size: 8
  per_device_eval_batch_size: 16
  optim: muon
  learning_rate: 4e-3
  warmup_steps: 50
  weight_decay: 0.1
  logging_steps: 50
  bf16: true
  use_cpu: true
compare:
  seeds: [1, 2, 3]
  keep_models: true
  methods:
    plain: {model.mhc.enabled: false}
    fast rates: &fast
      model.mhc.connection: grouped
      connection_lr: {phi: 4e-3, bias: 3e-2, alpha: 1e-2}
    attention's gate held: {<<: *fast, model.mhc.connection: held_attention_gate}
    FFN's gate held: {<<: *fast, model.mhc.connection: held_ffn_gate}
