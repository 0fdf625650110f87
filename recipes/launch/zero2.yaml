# For `accelerate launch --config_file`: gradients and optimizer state are sharded.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 2
deepspeed_config:
  zero_stage: 2
  gradient_accumulation_steps: auto
  gradient_clipping: auto
