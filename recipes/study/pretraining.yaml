# A small Qwen3 learns from seven books with Muon, and sees no token twice.
# `python -m benchmarks.pretraining BOOKS_FOLDER --only` writes the texts.
model:
  config:
    model_type: qwen3
    vocab_size: 1024
    hidden_size: 64
    intermediate_size: 192
    num_hidden_layers: 12
    num_attention_heads: 4
    num_key_value_heads: 4
    head_dim: 16
    tie_word_embeddings: true
  mhc: {enabled: true}
data:
  train: out/study/books/train
  eval: out/study/books/test.txt
  max_length: 128
  pack: true
training:
  output_dir: out/study/pretraining
  max_steps: 1200
  per_device_train_batch_size: 8
  per_device_eval_batch_size: 16
  optim: muon
  learning_rate: 8e-3
  warmup_steps: 50
  lr_scheduler_type: cosine_with_min_lr
  lr_scheduler_kwargs: {min_lr_rate: 0.1}
  weight_decay: 0.1
  logging_steps: 50
compare:
  validation: out/study/books/tuning.txt
  equal_time: true
  seeds: [1, 2, 3]
  methods:
    plain: {model.mhc.enabled: false}
    mHC:
