# For `hf-mhc compare`: do connections improve on LoRA alone on GSM8K (Cobbe et al., 2021)?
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
tune: lora
training:
  output_dir: out/comparison
  max_steps: 60
  per_device_train_batch_size: 1
compare:
  methods:
    LoRA: {model.mhc.enabled: false}
    LoRA and connections: {}
    connections: {tune: connections}
  second_text:
    source: recipes/data/harbour-log-test.txt
