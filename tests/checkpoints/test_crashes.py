import pytest

from support import crashes


@pytest.mark.parametrize(("kind", "more_faults"), [("folder", []), ("bucket", ["S3"])])
def test_kills_and_faults_lose_nothing_that_was_acknowledged(kind, more_faults):
    counts = crashes.run(kills=6, seed=1, kind=kind)
    assert min(counts[what] for what in ("full", "read-only", "engine", "checks", *more_faults)) > 0
