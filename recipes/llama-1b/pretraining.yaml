# A Llama of about 1B parameters from random weights, on two machines of eight GPUs, trained on FineWeb-Edu.
# This recipe has not been run in full, only at a tiny size on CPUs, and its learning rate is a guess.
# The connections are those that docs/training.md recommends, which were measured on a far smaller model.
# Run this on each machine. NUMBER is 0 or 1, and ADDRESS is the address of machine 0.
#   accelerate launch --config_file recipes/launch/two-machines.yaml --machine_rank NUMBER --main_process_ip ADDRESS \
#     -m hf_mhc train recipes/llama-1b/pretraining.yaml
model:
  config:
    model_type: llama
    vocab_size: 49152
    hidden_size: 2048
    intermediate_size: 5632
    num_hidden_layers: 20
    num_attention_heads: 16
    num_key_value_heads: 4
    max_position_embeddings: 4096
    tie_word_embeddings: true
  tokenizer: HuggingFaceTB/SmolLM2-135M
  mhc: {enabled: true, connection: grouped, stream_start: small_ffn}
data:
  train: HuggingFaceFW/fineweb-edu
  subset: sample-100BT
  streaming: true
  pack: true
  max_length: 4096
  max_eval_rows: 200
training:
  output_dir: out/llama-1b
  # Each machine holds one replica of the model, in eight shards, so that only gradients cross the network.
  parallelism_config: {dp_replicate_size: 2, dp_shard_size: 8}
  # Twenty tokens for each parameter, at 1,048,576 tokens a step.
  max_tokens: 20_000_000_000
  # If memory runs out, halve the batch size and double the accumulation steps.
  per_device_train_batch_size: 4
  gradient_accumulation_steps: 4
  bf16: true
  optim: muon
  learning_rate: 2e-3
  warmup_steps: 0.02
  lr_scheduler_type: cosine_with_min_lr
  lr_scheduler_kwargs: {min_lr_rate: 0.1}
  weight_decay: 0.1
