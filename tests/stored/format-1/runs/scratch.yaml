model:
  config: {model_type: llama, hidden_size: 8, intermediate_size: 8, num_hidden_layers: 2, num_attention_heads: 1}
  tokenizer: tokenizer
  mhc: {enabled: true, expansion_rate: 2}
data: {train: text.txt, eval: text.txt}
training: {output_dir: scratch, max_steps: 6, save_steps: 3, per_device_train_batch_size: 2, use_cpu: true, weight_decay: 0.1, adam_epsilon: 1e-4}
