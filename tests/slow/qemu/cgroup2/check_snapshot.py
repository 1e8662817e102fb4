"""The startup snapshot under the AppArmor profile, on another Linux and with cgroup v2."""

import subprocess

from support.cells import evaluate
from support.copies import CHURN, DRAWS, IS_COPY, THREADS_AND_FORKS


def test_copies_work_under_the_profile_and_meet_no_denial(make_pool, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # so that the template runs here too
    subprocess.run(["dmesg", "--clear"], check=True)
    pool = make_pool(snapshot=True)
    draws = f"{DRAWS}\nlist(map(str, draws))"
    with pool.lease() as first, pool.lease() as second:
        assert evaluate(first, IS_COPY)
        label = evaluate(first, "open('/proc/self/attr/current').read().strip()")
        assert label == "kernelpool (enforce)"
        assert not {*evaluate(first, draws)} & {*evaluate(second, draws)}
        evaluate(first, CHURN + THREADS_AND_FORKS)
        assert second.run("x = b'x' * 300 * 2**20").status == "oom"
    assert pool.stats().snapshot == "on"
    assert "DENIED" not in subprocess.check_output(["dmesg"], text=True)
