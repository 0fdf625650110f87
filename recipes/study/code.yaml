# As books.yaml, on the source of Python's standard library, in a shallow shape and in a deep one.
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
  mhc: {enabled: true, stream_start: blocks}
connection_lr: pretraining
data:
  train: out/study/code/train.jsonl
  eval: out/study/code/test.jsonl
  max_length: 128
  pack: true
training:
  output_dir: out/study/code-ladder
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
  validation: out/study/code/tuning.jsonl
  equal_time: true
  timed_steps: 40
  seeds: [1, 2, 3]
  methods:
    plain: {model.mhc.enabled: false, training.learning_rate: 4e-3}
    grouped with tables: {model.mhc: {connection: grouped, boundary: tables}}
  sizes:
    128 x 4:
    96 x 10:
      model.config: {hidden_size: 96, intermediate_size: 256, num_hidden_layers: 10, num_attention_heads: 3, num_key_value_heads: 3}
      training.max_steps: 1200
      compare.methods.plain.training.learning_rate: 1.6e-2
