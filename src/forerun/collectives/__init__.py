"""Exchanges among the ranks of one model."""

from forerun.collectives.group import CONNECTING, Group
from forerun.collectives.shared_memory import SharedMemory

__all__ = ["CONNECTING", "Group", "SharedMemory"]
