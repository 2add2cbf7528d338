"""The memory that a model takes, known before it is loaded."""

import operator
from dataclasses import astuple, dataclass

from forerun.ops.types import Storage
from forerun.paging.layout import CacheSizes
from forerun.runtime.spec import ModelSpec


@dataclass(frozen=True)
class Footprint:
    """What a model takes: its weights, and each page and slot of its cache."""

    weights: int = 0
    page: int = 0
    window_page: int = 0
    state: int = 0
    records: int = 0

    @classmethod
    def of(cls, spec: ModelSpec, cache: Storage, storage: Storage) -> "Footprint":
        pages = spec.page_bytes(cache, sliding=False), spec.page_bytes(cache, sliding=True)
        return cls(spec.weight_bytes(storage), *pages, spec.state_bytes, spec.record_bytes)

    def __add__(self, other: "Footprint") -> "Footprint":
        return Footprint(*map(operator.add, astuple(self), astuple(other)))

    def __mul__(self, count: int) -> "Footprint":
        return Footprint(*(count * size for size in astuple(self)))

    def cache_bytes(self, sizes: CacheSizes) -> int:
        pages = sizes.pages * self.page + sizes.window_pages * self.window_page
        return pages + sizes.states * (self.state + self.records) + sizes.saved_states * self.state
