# The base model is frozen, and only the connections train.
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M
  mhc:
    enabled: true
    expansion_rate: 4
data:
  train: recipes/data/harbour-log-train.txt
  eval: recipes/data/harbour-log-test.txt
  max_length: 256
tune: connections
training:
  output_dir: out/connections
  max_steps: 36
  per_device_train_batch_size: 4
