from support import crashes


def test_kills_and_faults_lose_nothing_that_was_acknowledged():
    counts = crashes.run(kills=6, seed=1)
    assert min(counts[what] for what in ("full", "read-only", "engine", "checks")) > 0
