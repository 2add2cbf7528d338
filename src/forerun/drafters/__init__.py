"""Sources of guesses. Each kind has a `Drafter`, and a `DrafterSpec` that `registry.py` lists."""
