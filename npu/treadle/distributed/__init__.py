"""Several ranks as one model: who works with whom, and what they exchange."""
