"""One model on several processes: FSDP, pipelines, and initialising a model in shards."""
