# For `accelerate launch --config_file`: each GPU holds a replica of the whole model.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
