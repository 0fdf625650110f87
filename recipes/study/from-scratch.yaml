# The mHC paper's claim, in small: a deep, narrow Llama learns the bytes of WikiText-2.
model:
  config:
    model_type: llama
    hidden_size: 48
    intermediate_size: 128
    num_hidden_layers: 24
    num_attention_heads: 2
    tie_word_embeddings: true
  tokenizer: recipes/study/bytes
  mhc: {enabled: true, stream_start: equal}
data:
  train: out/study/data/wikitext-train.txt
  eval: out/study/data/wikitext-test.txt
  max_length: 64
  pack: true
diagnostics: true
training:
  output_dir: out/study/from-scratch
  max_steps: 400
  per_device_train_batch_size: 8
  warmup_steps: 20
  weight_decay: 0.1
compare:
  methods:
    plain, 3e-3: {model.mhc.enabled: false, training.learning_rate: 3e-3}
    sinkhorn, 3e-3: &usual
      model.mhc.mixing_init: 2
      training.learning_rate: 3e-3
      connection_lr: {phi: 3e-3, bias: 3e-3, alpha: 3e-3}
    unconstrained, 3e-3: {<<: *usual, model.mhc.manifold: unconstrained, model.mhc.mixing_init: null}
    plain, 3e-2: {model.mhc.enabled: false, training.learning_rate: 3e-2}
    sinkhorn, 3e-2: &high
      model.mhc.mixing_init: 2
      training.learning_rate: 3e-2
      connection_lr: {phi: 3e-2, bias: 3e-2, alpha: 3e-2}
    unconstrained, 3e-2: {<<: *high, model.mhc.manifold: unconstrained, model.mhc.mixing_init: null}
