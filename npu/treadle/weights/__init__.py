"""Files to tensors: finding a model, reading and writing its weights, and their number formats."""
