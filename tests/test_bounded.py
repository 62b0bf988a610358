from concurrent.futures import ThreadPoolExecutor

from proxy.bounded import BoundedCache


def test_the_least_recently_used_goes_first():
    cache = BoundedCache(30)
    for key in "abc":
        cache.put(key, key, 10)
    cache.get("a")
    cache.put("d", "d", 10)
    assert [cache.get(key) for key in "abcd"] == ["a", None, "c", "d"]


def test_a_replaced_value_gives_back_its_room():
    cache = BoundedCache(30)
    cache.put("a", 1, 10)
    cache.put("b", 2, 15)
    cache.put("b", 3, 20)
    assert (cache.get("a"), cache.get("b")) == (1, 3)


def test_a_value_too_large_to_keep_leaves_no_stale_one_and_evicts_no_other():
    cache = BoundedCache(30)
    cache.put("a", 1, 10)
    cache.put("b", 2, 10)
    cache.put("b", 3, 31)
    assert (cache.get("a"), cache.get("b")) == (1, None)


def test_threads_share_it():
    cache = BoundedCache(8)

    def churn(start):
        for number in range(start, start + 5000):
            cache.put(number % 16, number % 16, 1)
            assert cache.get(number % 13) in (None, number % 13)
            cache.drop(number % 11)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, range(4)))
    assert sum(cache.get(key) is not None for key in range(16)) <= 8
