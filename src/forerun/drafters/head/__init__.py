"""Self-drafting: a small trained network that guesses from the target's own hidden states."""
