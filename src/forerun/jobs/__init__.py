"""Batch jobs: each answers every row of a file, and can be stopped and run again at any time."""
