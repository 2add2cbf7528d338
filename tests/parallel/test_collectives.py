"""Three ranks as threads, summing through gloo and through shared memory."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
from torch import distributed

from forerun.parallel.collectives import Group, SharedMemory

pytestmark = pytest.mark.ranks

SIZE = 3


def on_each(work, items):
    with ThreadPoolExecutor(SIZE) as pool:
        return list(pool.map(work, items))


@pytest.fixture(params=["gloo", "shared memory", "spinning"])
def groups(request):
    store, cpu = distributed.HashStore(), torch.device("cpu")
    with ExitStack() as cleanup:
        shared_memory = (
            None if request.param == "gloo" else SharedMemory.create(SIZE, cleanup, request.param == "spinning")
        )
        yield on_each(lambda rank: Group(store, rank, SIZE, "127.0.0.1", cpu, shared_memory), range(SIZE))


def test_every_rank_sums_in_rank_order_whatever_the_size(groups):
    random = torch.Generator().manual_seed(0)
    rounds = [torch.randn(SIZE + 1, rows, 1000, generator=random) for rows in (1, 600, 2, 1, 1, 7)]

    def add_up(group):
        totals = [start.clone() for *_, start in rounds]
        for parts, total in zip(rounds, totals, strict=True):
            group.add_up(parts[group.rank], total)
        return torch.cat(totals)

    expected = torch.cat([start + first + second + third for first, second, third, start in rounds])
    assert all(torch.equal(totals, expected) for totals in on_each(add_up, groups))


def test_a_rank_that_falls_silent_is_not_waited_for_once_it_is_known_to_be_lost(groups):
    groups[0].is_broken = lambda: True
    with pytest.raises(ConnectionError):
        groups[0].add_up(torch.ones(4), torch.zeros(4))
    on_each(lambda group: group.add_up(torch.ones(4), torch.zeros(4)), groups[1:])  # lets gloo's threads finish
