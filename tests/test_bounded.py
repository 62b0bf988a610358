from proxy.bounded import Cache, Memory


def test_caches_share_one_bound_and_the_least_recently_used_item_goes():
    memory = Memory(3 * 1400)
    letters, numbers = Cache(memory), Cache(memory)
    letters.put("a", "A", 1000)
    numbers.put("a", 1, 1000)
    letters.put("b", "B", 1000)
    assert (letters.get("a"), memory.used_bytes) == ("A", memory.limit_bytes)
    numbers.put("b", 2, 1000)
    assert [letters.get("a"), numbers.get("a"), letters.get("b"), numbers.get("b")] == ["A", None, "B", 2]


def test_an_item_larger_than_the_bound_replaces_its_key_and_evicts_nothing_else():
    cache = Cache(Memory(2000))
    cache.put("small", 1)
    cache.put("growing", 2)
    cache.put("growing", 3, 5000)
    assert (cache.get("small"), cache.get("growing")) == (1, None)
