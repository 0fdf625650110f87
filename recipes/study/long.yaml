# The headline pair, ten times as long.
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M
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
  output_dir: out/study/long
  max_steps: 600
  per_device_train_batch_size: 1
  per_device_eval_batch_size: 1
compare:
  seeds: [0]
  second_text:
    source: out/study/data/wikitext-test.txt
    max_rows: 20
  methods:
    LoRA r8: {model.mhc.enabled: false}
    LoRA r8 + connections: {}
