"""From logits to a token: penalties, grammars, the draw itself, and logprobs."""
