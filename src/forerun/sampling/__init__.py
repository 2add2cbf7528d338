"""From the target's logits to a token: penalties, grammars, keyed noise and log-probabilities."""
