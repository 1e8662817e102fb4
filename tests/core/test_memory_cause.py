"""On cgroup v2, which CI lacks: whether the limit or the host caused a kill."""

import pytest

from kernelpool.kernel_image.guest import memory

LIMIT = 2**28


@pytest.mark.parametrize(
    ("ooms", "peak", "expected"),
    [
        pytest.param(1, None, True, id="counted here"),
        pytest.param(0, LIMIT - 2**16, True, id="counted by a parent with the same limit"),
        pytest.param(0, LIMIT // 2, False, id="the host ran out"),
        pytest.param(0, None, False, id="the host ran out, before Linux 5.19"),
    ],
)
def test_kill_is_put_down_to_the_limit_only_if_it_was_reached(
    monkeypatch, tmp_path, ooms, peak, expected
):
    (tmp_path / "memory.events").write_text(f"max 0\noom {ooms}\noom_kill 1\n")
    if peak:
        (tmp_path / "memory.peak").write_text(f"{peak}\n")
    monkeypatch.setattr(memory, "_find", lambda limit: (str(tmp_path), True))
    assert memory.Memory(LIMIT, on_disk=False).limit_was_reached() == expected
