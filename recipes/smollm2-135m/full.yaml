# Every weight trains.
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M
  mhc:
    enabled: true
    expansion_rate: 4
data:
  train: recipes/data/harbour-log-train.txt
  eval: recipes/data/harbour-log-test.txt
  max_length: 256
tune: full
training:
  output_dir: out/full
  max_steps: 24
  per_device_train_batch_size: 4
