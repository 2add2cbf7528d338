"""Keeps on disk what a start works out from a model's files, so that the next start need not."""
