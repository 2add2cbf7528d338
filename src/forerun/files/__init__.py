"""Reads the prompt and workload files that users save: text, JSON Lines, JSON and CSV."""

from forerun.files.encoding import decode
from forerun.files.prompts import Row, read_prompts

__all__ = ["Row", "decode", "read_prompts"]
