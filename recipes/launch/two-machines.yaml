# For `accelerate launch --config_file`: eight GPUs on each of two machines. The recipe says how to shard the model.
# Add --machine_rank, 0 or 1, and the first machine's address as --main_process_ip.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
