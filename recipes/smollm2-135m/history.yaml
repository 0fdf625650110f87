# History connections beside LoRA, with a falling temperature, and with diagnostics in the log.
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M
  mhc:
    enabled: true
    connection: history
data:
  train: recipes/data/harbour-log-train.txt
  eval: recipes/data/harbour-log-test.txt
  max_length: 256
tune: lora
temperature_schedule: {start: 2.0, end: 1.0}
diagnostics: true
training:
  output_dir: out/history
  max_steps: 36
  per_device_train_batch_size: 4
