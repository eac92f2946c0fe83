"""Uses a scheduler at random, and checks its account of the pages at every step."""

import numpy as np

import jaxspec as js

SYSTEM = [1, 2, 3, 4, 0, 1, 2, 3, 3, 2]


def check_accounts(pool):
    account = pool._dispatcher.caches.pages
    assert set(account.tables) == set(pool._dispatcher.batch.in_slots)
    for group, pages in enumerate(account.pools):
        assert sorted([*pages.users, *pages.idle, *pages.free]) == list(range(pages.size))
        tables = *account.tables.values(), account._borrowed
        held = [page for own in tables for page in own[group] if page >= 0]
        assert sorted(pages.users.elements()) == sorted(held)
        assert all(map(pages.is_known, pages.idle))
        assert not any(map(pages.is_known, pages.free))


def play(seed, pool, models):
    """Random adds, cancels and updates. Returns the requests, the results, and all weights."""
    rng, requests, done, cancelled = np.random.default_rng(seed), {}, {}, set()
    texts, versions = [SYSTEM], [models[0]]

    def take(completions):
        for each in completions:
            assert each.index not in cancelled
            assert done.setdefault((each.index, each.sample), each) is each
            texts.append(requests[each.index].prompt + each.tokens)

    for action in rng.choice(5, 120, p=[0.3, 0.45, 0.15, 0.07, 0.03]):
        if action == 0:
            start = texts[rng.integers(len(texts))][: rng.integers(28)]
            prompt = start + rng.integers(5, size=rng.integers(not start, 5)).tolist()
            request = js.Request(prompt, max_new_tokens=int(rng.integers(17)))
            requests[pool.add(request)] = request
        elif action == 1:
            take(pool.step())
        elif action == 2 and pool:
            take([next(pool)])
        elif action == 3 and requests:
            index = int(rng.integers(max(len(requests) - 8, 0), len(requests)))
            is_open = index not in cancelled and not {(index, 0), (index, 1)} <= done.keys()
            assert pool.cancel(index) == is_open
            cancelled.add(index)
        elif action == 4:
            versions.append(models[rng.integers(len(models))])
            pool.set_model(versions[-1])
        check_accounts(pool)
    take(pool)
    check_accounts(pool)
    assert pool.stats.pages_in_use == 0
    assert {(i, sample) for i in requests.keys() - cancelled for sample in (0, 1)} <= done.keys()
    return requests, done, versions
