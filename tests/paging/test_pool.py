import tracemalloc

import pytest

from forerun.paging.pool import Pool


def cache(pool, *digests):
    entries = pool.allocate(len(digests))
    for digest, entry in zip(digests, entries, strict=True):
        pool.publish(digest, entry)
    pool.release(entries)
    return entries


def test_a_pool_of_a_million_pages_takes_no_memory_for_them():
    tracemalloc.start()
    pool = Pool(1_000_000)
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert pool.free == 1_000_000
    assert size < 100_000


def test_freed_pages_are_used_again_before_untouched_ones_and_cached_ones_last():
    pool = Pool(4)
    [cached] = cache(pool, b"a")
    [used] = pool.allocate(1)
    pool.release([used])
    assert pool.allocate(4) == [used, 2, 3, cached]
    assert b"a" not in pool


def test_asking_for_too_many_pages_takes_none():
    pool = Pool(2)
    with pytest.raises(ValueError, match="only 2"):
        pool.allocate(3)
    assert pool.free == 2


def test_a_shared_page_is_free_only_after_its_last_holder():
    pool = Pool(1)
    cache(pool, b"a")
    first, second = pool.share([b"a"]), pool.share([b"a"])
    pool.release(first)
    assert pool.free == 0
    pool.release(second)
    assert pool.free == 1


def test_eviction_takes_the_end_of_the_least_recently_used_text():
    pool = Pool(4)
    cache(pool, b"a", b"ab")
    stale = cache(pool, b"x", b"xy")
    pool.release(pool.share([b"a", b"ab"]))
    assert pool.allocate(1) == stale[1:]
    assert [digest in pool for digest in (b"a", b"ab", b"x", b"xy")] == [True, True, True, False]


def test_a_page_computed_twice_is_cached_once_and_as_recently_used():
    pool = Pool(3)
    [old], _ = cache(pool, b"a"), cache(pool, b"b")
    new = cache(pool, b"a")
    assert pool.allocate(1) == [old]
    pool.allocate(1)
    assert pool.share([b"a"]) == new


@pytest.mark.parametrize("drop", [Pool.clear_cache, lambda pool: pool.forget(b"a")])
def test_a_page_that_leaves_the_cache_stays_with_its_holder(drop):
    pool = Pool(2)
    cache(pool, b"a")
    held = pool.share([b"a"])
    drop(pool)
    assert b"a" not in pool
    assert pool.allocate(pool.free) == [1]
    pool.release(held)
    assert pool.allocate(pool.free) == held
