"""Who holds which page and which state slot of a cache, and what can be found again by its text. It stores no keys."""

from forerun.paging.allocation import Allocation
from forerun.paging.pools import Disk, Pools

__all__ = ["Allocation", "Disk", "Pools"]
