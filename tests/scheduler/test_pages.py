import random

import pytest

from antiphon import ContextFull
from antiphon.scheduler.pages import CACHED_PREFIXES, PAGE_TOKENS, SCRATCH, PagePool, PageTable, Prefix, pages_for


def test_full_pages_are_shared_and_a_partial_one_is_copied():
    pool = PagePool("cache", 8)
    first, second = PageTable(pool, 1, 4), PageTable(pool, 2, 4)
    first.grow(40)
    written = first.pages[2]
    first.share("prompt", 40)
    assert second.adopt("prompt")
    assert first.pages[:2] == second.pages[:2]
    assert pool.copies == [(written, first.pages[2]), (written, second.pages[2])]
    assert pool.free == 4
    first.release()
    assert pool.free == 5
    second.release()
    assert (pool.free, pool.reserved) == (8, 0)
    assert set(pool.edits.values()) == {SCRATCH}


def test_growing_past_the_reservation_is_a_typed_error():
    table = PageTable(PagePool("cache", 8), 1, 2)
    table.grow(2 * PAGE_TOKENS)
    with pytest.raises(ContextFull, match="33 tokens"):
        table.grow(2 * PAGE_TOKENS + 1)


def test_the_prefix_cache_is_bounded_and_keeps_what_is_used():
    pool = PagePool("cache", 1000)
    for key in range(CACHED_PREFIXES + 5):
        table = PageTable(pool, 1, 1)
        table.grow(PAGE_TOKENS)
        table.share(key, PAGE_TOKENS)
        table.trim(0)
        assert table.adopt(0)
        table.release()
    assert not PageTable(pool, 1, 1).adopt(1)


@pytest.mark.parametrize("seed", range(20))
def test_every_session_reads_back_what_it_wrote(seed):
    """The pool has exactly the pages reserved, so prefixes are evicted all the time."""
    rng, pool = random.Random(seed), PagePool("cache", 9)
    device = {page: [None] * PAGE_TOKENS for page in range(1, 10)}
    tables = {slot: PageTable(pool, slot, 3) for slot in (1, 2, 3)}
    contents, device_tables, prefixes = dict.fromkeys(tables, ()), {}, []

    def follow():
        for source, target in pool.copies:
            device[target] = list(device[source])
        device_tables.update(pool.edits)
        pool.copies.clear()
        pool.edits.clear()

    def cell(slot, position):
        return device[device_tables[slot, position // PAGE_TOKENS]], position % PAGE_TOKENS

    for _ in range(400):
        slot, action = rng.choice([1, 2, 3]), rng.choice(["write", "write", "trim", "share", "reopen"])
        table, held = tables[slot], contents[slot]
        if action == "write":
            contents[slot] += tuple(rng.random() for _ in range(rng.randint(0, table.most_tokens - len(held))))
            table.grow(len(contents[slot]))
            follow()
            for position in range(len(held), len(contents[slot])):
                page, offset = cell(slot, position)
                page[offset] = contents[slot][position]
            for other, tokens in contents.items():
                assert tuple(page[at] for page, at in (cell(other, i) for i in range(len(tokens)))) == tokens
        elif action == "trim":
            contents[slot] = held[: rng.randint(0, len(held))]
            table.trim(len(contents[slot]))
        elif action == "share" and held:
            table.share(held, len(held))
            prefixes.append(held)
        elif action == "reopen":
            table.release()
            tables[slot], prefix = PageTable(pool, slot, 3), rng.choice(prefixes[-3:] or [()])
            contents[slot] = prefix if tables[slot].adopt(prefix) else ()
    for table in tables.values():
        table.release()
    assert pool.free == 9


@pytest.mark.parametrize("seed", range(20))
def test_a_prefix_is_reserved_once_and_no_admitted_session_runs_out(seed):
    """Sessions are admitted until the pool is full, take every page that they may, and read back what they wrote."""
    rng, pool, device, tables = random.Random(seed), PagePool("cache", 14), {}, {}
    prefixes = [Prefix(key, tokens, live) for key, tokens in (("a", 40), ("b", 32), ("c", 5)) for live in (True, False)]

    def write(table, start, values):
        table.grow(start + len(values))
        for source, target in pool.copies:
            device[target] = dict(device[source])
        pool.copies.clear()
        for position, value in enumerate(values, start):
            device.setdefault(table.pages[position // PAGE_TOKENS], {})[position % PAGE_TOKENS] = value

    for slot in range(1, 300):
        prefix = rng.choice(prefixes)
        needed = pages_for(prefix.tokens) + 1
        while pool.unshared(needed, prefix) > pool.size - pool.reserved or (tables and rng.random() < 0.2):
            tables.pop(table := rng.choice(list(tables)))
            table.release()
        table, prompt = PageTable(pool, slot, needed, prefix), [(prefix.key, n) for n in range(prefix.tokens)]
        if not table.adopt(prefix.key):
            write(table, 0, prompt)
            table.share(prefix.key, prefix.tokens)
        write(table, prefix.tokens, own := [slot] * (table.most_tokens - prefix.tokens))
        tables[table] = prefix, prompt + own
        for table, (_, held) in tables.items():
            assert [device[table.pages[n // PAGE_TOKENS]][n % PAGE_TOKENS] for n in range(len(held))] == held
        shared = [prefix.tokens // PAGE_TOKENS for prefix, _ in tables.values()]
        once = [prefix.tokens // PAGE_TOKENS for prefix in {prefix for prefix, _ in tables.values()}]
        assert pool.reserved == sum(len(table.pages) for table in tables) - sum(shared) + sum(once)
    for table in tables:
        table.release()
    assert (pool.free, pool.reserved) == (14, 0)
