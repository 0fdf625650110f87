"""Finding the residual blocks of a model that get connections, and working out what a checkpoint holds."""
