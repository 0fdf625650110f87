# A small Llama from random weights, with Muon. The connections are those that docs/training.md recommends.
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
    connection: grouped
    stream_start: small_ffn
    gating_init: 0.3
data:
  train: recipes/data/harbour-log-train.txt
  eval: recipes/data/harbour-log-test.txt
  max_length: 256
tune: full
training:
  output_dir: out/from-scratch
  max_steps: 150
  per_device_train_batch_size: 4
  optim: muon
  learning_rate: 8e-3
  warmup_steps: 10
  weight_decay: 0.1
