model:
  name_or_path: base
  tokenizer: tokenizer
  mhc: {enabled: true, expansion_rate: 2}
tune: lora
lora: {r: 1, target_modules: [q_proj]}
data: {train: text.txt, max_length: 12}
training: {output_dir: stopped, max_steps: 4, save_steps: 2, per_device_train_batch_size: 2, use_cpu: true, learning_rate: 0.1}
compare: {seeds: [0, 1]}
