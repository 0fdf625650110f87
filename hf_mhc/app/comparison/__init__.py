"""Train several methods on the same batches, over several seeds, and say which differ."""
