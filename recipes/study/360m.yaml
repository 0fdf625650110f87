# The headline pair on a larger model, with the default rates.
model:
  name_or_path: HuggingFaceTB/SmolLM2-360M
  mhc: {enabled: true}
data:
  train: out/study/data/gsm8k-train.jsonl
  eval: out/study/data/gsm8k-test.jsonl
  template: "Question: {question}\nAnswer: {answer}"
  max_eval_rows: 48
  max_length: 256
  pack: true
tune: lora
training:
  output_dir: out/study/360m
  max_steps: 60
  per_device_train_batch_size: 1
  per_device_eval_batch_size: 1
compare:
  seeds: [0, 1]
  methods:
    LoRA r8: {model.mhc.enabled: false}
    LoRA r8 + connections: {}
