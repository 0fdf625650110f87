# Three rates for each method of the study, judged on rows held out from the training data.
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M
  mhc: {enabled: true}
data:
  train: out/study/data/gsm8k-train.jsonl
  template: "Question: {question}\nAnswer: {answer}"
  max_length: 256
  pack: true
  max_eval_rows: 32
tune: lora
training:
  output_dir: out/study/tuning
  max_steps: 60
  per_device_train_batch_size: 1
  per_device_eval_batch_size: 1
compare:
  seeds: [9]
  baseline: LoRA r8, 3e-3
  methods:
    LoRA r1, 1.5e-3: {model.mhc.enabled: false, lora.r: 1, training.learning_rate: 1.5e-3}
    LoRA r1, 3e-3: {model.mhc.enabled: false, lora.r: 1, training.learning_rate: 3e-3}
    LoRA r1, 6e-3: {model.mhc.enabled: false, lora.r: 1, training.learning_rate: 6e-3}
    LoRA r8, 1.5e-3: {model.mhc.enabled: false, training.learning_rate: 1.5e-3}
    LoRA r8, 3e-3: {model.mhc.enabled: false, training.learning_rate: 3e-3}
    LoRA r8, 6e-3: {model.mhc.enabled: false, training.learning_rate: 6e-3}
    LoRA r19, 1.5e-3: {model.mhc.enabled: false, lora.r: 19, training.learning_rate: 1.5e-3}
    LoRA r19, 3e-3: {model.mhc.enabled: false, lora.r: 19, training.learning_rate: 3e-3}
    LoRA r19, 6e-3: {model.mhc.enabled: false, lora.r: 19, training.learning_rate: 6e-3}
    LoRA r8 + connections, 1.5e-3: {training.learning_rate: 1.5e-3}
    LoRA r8 + connections, 3e-3: {training.learning_rate: 3e-3}
    LoRA r8 + connections, 6e-3: {training.learning_rate: 6e-3}
    full, 1.5e-4: {model.mhc.enabled: false, tune: full, training.learning_rate: 1.5e-4}
    full, 3e-4: {model.mhc.enabled: false, tune: full, training.learning_rate: 3e-4}
    full, 6e-4: {model.mhc.enabled: false, tune: full, training.learning_rate: 6e-4}
    full + connections, 1.5e-4: {tune: full, training.learning_rate: 1.5e-4}
    full + connections, 3e-4: {tune: full, training.learning_rate: 3e-4}
    full + connections, 6e-4: {tune: full, training.learning_rate: 6e-4}
    connections, 1.5e-3: {tune: connections, training.learning_rate: 1.5e-3}
    connections, 3e-3: {tune: connections, training.learning_rate: 3e-3}
    connections, 6e-3: {tune: connections, training.learning_rate: 6e-3}
    connections without gains, 1.5e-3: {tune: connections, model.mhc.channel_gains: false, training.learning_rate: 1.5e-3}
    connections without gains, 3e-3: {tune: connections, model.mhc.channel_gains: false, training.learning_rate: 3e-3}
    connections without gains, 6e-3: {tune: connections, model.mhc.channel_gains: false, training.learning_rate: 6e-3}
    connections with n = 1, 1.5e-3: {tune: connections, model.mhc.expansion_rate: 1, training.learning_rate: 1.5e-3}
    connections with n = 1, 3e-3: {tune: connections, model.mhc.expansion_rate: 1, training.learning_rate: 3e-3}
    connections with n = 1, 6e-3: {tune: connections, model.mhc.expansion_rate: 1, training.learning_rate: 6e-3}
    connections with identity, 1.5e-3: {tune: connections, model.mhc.manifold: identity, training.learning_rate: 1.5e-3}
    connections with identity, 3e-3: {tune: connections, model.mhc.manifold: identity, training.learning_rate: 3e-3}
    connections with identity, 6e-3: {tune: connections, model.mhc.manifold: identity, training.learning_rate: 6e-3}
