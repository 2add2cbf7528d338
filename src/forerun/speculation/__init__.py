"""Trees of guesses: what a drafter owes, which guesses are worth a row, and how they are verified."""
