# For `accelerate launch --config_file`: weights, gradients and optimizer state are sharded.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 2
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: true
  zero3_save_16bit_model: true
  gradient_accumulation_steps: auto
  gradient_clipping: auto
