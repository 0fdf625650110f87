# fp32 against bf16 weights, and against autocast to bf16.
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
  output_dir: out/study/bf16
  max_steps: 60
  per_device_train_batch_size: 1
  per_device_eval_batch_size: 1
compare:
  seeds: [0]
  second_text:
    source: out/study/data/wikitext-test.txt
    max_rows: 20
  methods:
    LoRA r8 + connections: {}
    LoRA r8 + connections, bf16: {model.dtype: bfloat16}
    LoRA r8 + connections, autocast: {training.bf16: true, training.use_cpu: true}
    connections: {tune: connections}
    connections, bf16: {tune: connections, model.dtype: bfloat16}
    connections, autocast: {tune: connections, training.bf16: true, training.use_cpu: true}
    connections without gains: {tune: connections, model.mhc.channel_gains: false, training.learning_rate: 6e-3}
    connections without gains, bf16: {tune: connections, model.mhc.channel_gains: false, training.learning_rate: 6e-3, model.dtype: bfloat16}
    connections without gains, autocast: {tune: connections, model.mhc.channel_gains: false, training.learning_rate: 6e-3, training.bf16: true, training.use_cpu: true}
