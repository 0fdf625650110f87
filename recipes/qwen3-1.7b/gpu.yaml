# For `hf-mhc compare`, on one GPU: do connections improve on LoRA alone in a larger model?
# This recipe has not been run, and its learning rate is a guess. For 8B, set model.name_or_path=Qwen/Qwen3-8B-Base.
model:
  name_or_path: Qwen/Qwen3-1.7B-Base
  dtype: bfloat16
  mhc: {enabled: true, checkpoint: true}
data:
  train: openai/gsm8k
  eval: openai/gsm8k
  subset: main
  template: "Question: {question}\nAnswer: {answer}"
  max_length: 1024
  pack: true
tune: lora
training:
  output_dir: out/qwen3-1.7b
  num_train_epochs: 1
  per_device_train_batch_size: 4
  per_device_eval_batch_size: 4
  learning_rate: 5e-4
  warmup_steps: 10
compare:
  methods:
    LoRA: {model.mhc.enabled: false}
    LoRA and connections: {}
