"""Layer kinds, the one decoder that runs them, and the families that map checkpoints onto them."""
