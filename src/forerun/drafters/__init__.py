"""Sources of guesses. Each implements `speculation.drafter.Drafter`."""
