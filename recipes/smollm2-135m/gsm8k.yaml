# The connections alone learn GSM8K (Cobbe et al., 2021), in 60 steps of 256 tokens.
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M
  mhc:
    enabled: true
data:
  train: openai/gsm8k
  eval: openai/gsm8k
  subset: main
  template: "Question: {question}\nAnswer: {answer}"
  max_length: 256
  pack: true
  max_eval_rows: 64
tune: connections
training:
  output_dir: out/gsm8k
  max_steps: 60
  per_device_train_batch_size: 1
