"""Reads the prompt and workload files that users save: text, JSON Lines, JSON and CSV."""

from forerun.files.prompts import Row, read_prompts

__all__ = ["Row", "read_prompts"]
