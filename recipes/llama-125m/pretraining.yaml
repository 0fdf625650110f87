# A Llama of about 125M parameters from random weights, on one GPU in bf16, with FineWeb-Edu as a streaming dataset.
# This recipe has not been run in full, only at a tiny size, and its learning rate is a guess.
# The connections are those that docs/training.md recommends, which were measured on a far smaller model.
model:
  config:
    model_type: llama
    vocab_size: 49152
    hidden_size: 768
    intermediate_size: 2048
    num_hidden_layers: 12
    num_attention_heads: 12
    max_position_embeddings: 1024
    tie_word_embeddings: true
  tokenizer: HuggingFaceTB/SmolLM2-135M
  mhc: {enabled: true, connection: grouped, stream_start: small_ffn}
data:
  train: HuggingFaceFW/fineweb-edu
  subset: sample-10BT
  streaming: true
  pack: true
  max_length: 1024
training:
  output_dir: out/llama-125m
  # Twenty tokens for each parameter, at 262,144 tokens a step.
  max_tokens: 2_500_000_000
  # If memory runs out, halve the batch size and double the accumulation steps.
  per_device_train_batch_size: 8
  gradient_accumulation_steps: 32
  bf16: true
  optim: muon
  learning_rate: 3e-3
  warmup_steps: 0.02
  lr_scheduler_type: cosine_with_min_lr
  lr_scheduler_kwargs: {min_lr_rate: 0.1}
  weight_decay: 0.1
