# Every method on WikiText-2 (Merity et al., 2016), each at its rate from tuning.yaml.
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M
  mhc: {enabled: true}
data:
  train: out/study/data/wikitext-train.txt
  eval: out/study/data/wikitext-test.txt
  max_length: 256
  pack: true
tune: lora
training:
  output_dir: out/study/wikitext
  max_steps: 60
  per_device_train_batch_size: 1
  per_device_eval_batch_size: 1
compare:
  second_text:
    source: out/study/data/gsm8k-test.jsonl
    template: "Question: {question}\nAnswer: {answer}"
    max_rows: 12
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
