# Every method on GSM8K (Cobbe et al., 2021), each at its rate from tuning.yaml.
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
  output_dir: out/study/gsm8k
  max_steps: 60
  per_device_train_batch_size: 1
  per_device_eval_batch_size: 1
compare:
  second_text:
    source: out/study/data/wikitext-test.txt
    max_rows: 20
  methods:
    LoRA r8: {model.mhc.enabled: false}
    LoRA r8 + connections: {}
    LoRA r19: {model.mhc.enabled: false, lora.r: 19}
    LoRA r1: {model.mhc.enabled: false, lora.r: 1}
    full: {model.mhc.enabled: false, tune: full, training.learning_rate: 1.5e-4}
    full + connections: {tune: full, training.learning_rate: 1.5e-4}
    connections: {tune: connections}
    connections with n = 1: {tune: connections, model.mhc.expansion_rate: 1}
    connections with identity: {tune: connections, model.mhc.manifold: identity}
    connections without gains: {tune: connections, model.mhc.channel_gains: false, training.learning_rate: 6e-3}
