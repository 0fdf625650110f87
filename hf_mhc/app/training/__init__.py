"""Fine-tuning: learning rates, recipes, data and the training run."""
