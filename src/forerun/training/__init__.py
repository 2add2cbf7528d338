"""Trains a head for self-drafting.

`Trainer` (trainer.py) has the target generate a `Dataset`, and fits heads to it. `forerun train` runs it for one round
(offline.py). An idle engine runs it round after round (online.py), on requests too (learner.py, recorder.py).
"""
