"""Exchanges among the ranks of one model."""

from forerun.parallel.collectives.group import CONNECTING, Group
from forerun.parallel.collectives.shared_memory import SharedMemory

__all__ = ["CONNECTING", "Group", "SharedMemory"]
