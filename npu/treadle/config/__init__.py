"""What a user asks for: options, sampling, recipes and the JSON files of a checkpoint. It needs no torch."""
