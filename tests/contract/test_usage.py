"""Result.usage. CPU time is compared with the cell's own clock, so load changes nothing."""

import pytest

MIB = 2**20
BURN = "import time; end = time.process_time() + 0.4\nwhile time.process_time() < end: pass"


def test_cpu_time_is_the_cells_own_with_its_children_and_not_its_waiting(session):
    assert session.run(BURN).usage.cpu_seconds == pytest.approx(0.55, abs=0.2)
    child = session.run(f"import subprocess; subprocess.run(['python', '-c', {BURN!r}])")
    assert child.usage.cpu_seconds > 0.35
    assert session.exec(["python", "-c", BURN]).usage.cpu_seconds > 0.35
    assert session.run("time.sleep(0.5)").usage.cpu_seconds < 0.2


def test_peak_memory_has_a_short_spike_and_forgets_it_in_the_next_cell(session):
    idle = session.run("1").usage.peak_memory
    spike = session.run("len(b'x' * 30 * 2**20)").usage.peak_memory
    after = session.run("sum(range(10**6))").usage.peak_memory
    assert idle > MIB
    assert (spike - idle) / MIB == pytest.approx(30, abs=8)
    assert (after - idle) / MIB == pytest.approx(0, abs=8)


def test_cell_that_dies_still_has_its_usage(session):
    result = session.run(f"held = b'x' * 50 * 2**20\n{BURN}\nimport os; os._exit(1)")
    assert result.status == "crashed"
    assert result.usage.cpu_seconds > 0.35
    assert result.usage.peak_memory > 50 * MIB
