"""A recipe's training run: its data, model and Trainer, its checkpoints, and resuming."""
