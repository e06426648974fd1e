"""Turns requests into steps: the scheduler, the cache's accounts, sampling and drafting. It knows nothing of torch."""
