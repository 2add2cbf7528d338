"""Asynchronous drafting: a draft model in a process of its own, which works while the target verifies.

`drafter.py` is the worker's end, an ordinary drafter. `process.py` is the other end, and `speculation_cache.py` decides
which outcomes of the running pass to draft for.
"""
