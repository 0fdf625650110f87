# A ladder of three small Qwen3 models, which learn from seven books with Muon, and see no token twice.
# `python -m benchmarks.pretraining` writes the texts, and runs this.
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
  train: out/study/books/train
  eval: out/study/books/test.txt
  max_length: 128
  pack: true
training:
  output_dir: out/study/books-ladder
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
  validation: out/study/books/tuning.txt
  equal_time: true
  timed_steps: 40
  seeds: [1, 2, 3]
  methods:
    plain: {model.mhc.enabled: false, training.learning_rate: 4e-3}
    one stream: {model.mhc: {connection: grouped, expansion_rate: 1}}
    mHC: {training.learning_rate: 1.6e-2}
    grouped with tables: {model.mhc: {connection: grouped, boundary: tables}}
  sizes:
    128 x 4:
    192 x 6:
      model.config: {hidden_size: 192, intermediate_size: 576, num_hidden_layers: 6, num_attention_heads: 6, num_key_value_heads: 6}
      training: {max_steps: 1200, learning_rate: 4e-3}
      compare.methods: {plain.training.learning_rate: 2e-3, one stream.training.learning_rate: 2e-3, mHC: null}
    # One seed of two methods, at the rates that were best at the size before.
    256 x 8:
      model.config: {hidden_size: 256, intermediate_size: 768, num_hidden_layers: 8, num_attention_heads: 8, num_key_value_heads: 8}
      training: {max_steps: 1400, learning_rate: 4e-3}
      compare.methods: {plain.training.learning_rate: 2e-3, one stream: null, mHC: null}
      compare.seeds: [1]
      compare.tune_rates: false
    # The first size on four times the tokens, at its best rates.
    128 x 4 longer:
      training.max_steps: 3200
      compare.methods: {one stream: null, mHC: null}
      compare.tune_rates: false
