"""One model on several processes: FSDP, pipelines, and building a model that is sharded from its start."""
