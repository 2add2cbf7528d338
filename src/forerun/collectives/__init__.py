"""Exchanges among the ranks of one model."""

from forerun.collectives.board import BoardFiles
from forerun.collectives.group import CONNECTING, Group

__all__ = ["CONNECTING", "BoardFiles", "Group"]
