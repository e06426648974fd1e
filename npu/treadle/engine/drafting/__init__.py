"""Guesses at a request's next tokens. The model checks them all in one step, so they change only the speed."""
