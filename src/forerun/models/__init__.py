"""Checkpoints, the model families, and the paged cache that they run over."""
