"""Finding the residual blocks of a model, and loading a checkpoint so that it gets connections for them."""
