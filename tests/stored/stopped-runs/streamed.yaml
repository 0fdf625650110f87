model:
  config: {model_type: llama, hidden_size: 8, intermediate_size: 8, num_hidden_layers: 1, num_attention_heads: 1}
  tokenizer: ../format-1/runs/tokenizer
  mhc: {enabled: true, expansion_rate: 2}
data: {train: rows.txt, max_length: 24, streaming: true, shuffle_buffer: 4}
training: {output_dir: streamed, max_steps: 6, save_steps: 3, per_device_train_batch_size: 16, use_cpu: true, adam_epsilon: 1e-4}
