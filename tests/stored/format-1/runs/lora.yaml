model:
  name_or_path: ../base
  tokenizer: tokenizer
  mhc: {enabled: true, expansion_rate: 2, channel_gains: true}
tune: lora
lora: {r: 1, target_modules: [q_proj]}
data: {train: text.txt, eval: text.txt}
training: {output_dir: lora, max_steps: 6, save_steps: 3, per_device_train_batch_size: 2, use_cpu: true, weight_decay: 0.1, adam_epsilon: 1e-4}
