"""Several ranks as one model: who holds which slice, and what they exchange."""
