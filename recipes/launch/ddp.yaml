# For `accelerate launch --config_file`: a whole copy of the model on each GPU.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
