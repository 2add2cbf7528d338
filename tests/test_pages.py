import tracemalloc

import pytest

from forerun.pages import PagePool

TEXT = list(range(50))


def cache(pool, tokens):
    pages = pool.allocate(len(tokens) // 16)
    pool.publish(tokens, pages, 0, len(pages))
    pool.release(pages)
    return pages


def test_a_pool_of_a_million_pages_takes_no_memory_for_them():
    tracemalloc.start()
    pool = PagePool(1_000_000)
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert pool.free == 1_000_000
    assert size < 100_000


def test_freed_pages_are_used_again_before_untouched_ones_and_cached_ones_last():
    pool = PagePool(4)
    [cached] = cache(pool, TEXT[:16])
    [used] = pool.allocate(1)
    pool.release([used])
    assert pool.allocate(4) == [used, 2, 3, cached]
    assert pool.match(TEXT) == []


def test_asking_for_too_many_pages_takes_none():
    pool = PagePool(2)
    with pytest.raises(ValueError, match="only 2"):
        pool.allocate(3)
    assert pool.free == 2


def test_a_match_is_the_whole_pages_of_the_shared_prefix():
    pool = PagePool(8)
    pages = cache(pool, TEXT)
    assert pool.match(TEXT[:47]) == pages[:2]
    assert pool.match([*TEXT[:20], 999, *TEXT[21:]]) == pages[:1]
    assert pool.match(TEXT[16:]) == []


def test_a_page_is_not_matched_after_a_different_prefix():
    pool = PagePool(8)
    cache(pool, TEXT[:32])
    other = cache(pool, [7] * 16)
    assert pool.match([7] * 16 + TEXT[16:32]) == other


def test_a_shared_page_is_free_only_after_its_last_holder():
    pool = PagePool(3)
    cache(pool, TEXT)
    first, second = pool.match(TEXT), pool.match(TEXT)
    pool.release(first)
    assert pool.free == 0
    pool.release(second)
    assert pool.free == 3


def test_eviction_takes_the_end_of_the_least_recently_used_text():
    pool = PagePool(4)
    reused, stale = cache(pool, TEXT[:32]), cache(pool, [7] * 32)
    pool.release(pool.match(TEXT))
    assert pool.allocate(1) == stale[1:]
    assert pool.match([7] * 32) == stale[:1]
    assert pool.match(TEXT) == reused


def test_a_text_computed_twice_is_cached_once_and_its_chain_goes_on():
    pool = PagePool(8)
    first = cache(pool, TEXT[:16])
    twin = pool.allocate(2)
    pool.publish(TEXT, twin, 0, 1)
    pool.publish(TEXT, twin, 1, 2)
    pool.release(twin)
    assert pool.match(TEXT) == [first[0], twin[1]]
    assert pool.allocate(1) == twin[:1]


def test_clearing_the_cache_leaves_running_sequences_able_to_publish():
    pool = PagePool(4)
    cache(pool, [7] * 16)
    pages = pool.allocate(2)
    pool.publish(TEXT, pages, 0, 1)
    pool.clear_cache()
    pool.publish(TEXT, pages, 1, 2)
    assert pool.match([7] * 16) == pool.match(TEXT) == pool.match(TEXT[16:]) == []
    pool.release(pages)
    assert sorted(pool.allocate(4)) == [0, 1, 2, 3]
