"""Who holds which block of the cache, and which can be found again by their tokens. The tensors are the backend's."""
