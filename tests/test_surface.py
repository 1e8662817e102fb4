"""A program that is written against a release works with every later one."""

import pytest

from support import surface


@pytest.fixture(scope="module")
def current():
    return surface.current()


def test_nothing_public_is_removed_or_changed(current):
    assert sorted(surface.recorded() - current) == []


def test_nothing_becomes_public_by_accident(current):
    advice = "Make these private, or record them: PYTHONPATH=tests python -m support.surface"
    assert sorted(current - surface.recorded()) == [], advice


@pytest.mark.parametrize(
    ("changed", "breaks"),
    [
        (lambda code, timeout=30, *, quiet=False, more=1: 0, False),
        (lambda code, quiet=False, timeout=30: 0, True),
        (lambda code, timeout=60, *, quiet=False: 0, True),
        (lambda code, *, timeout=30, quiet=False: 0, True),
        (lambda source, timeout=30, *, quiet=False: 0, True),
        (lambda code, timeout=30, *, quiet=False, needed: 0, True),
        (lambda code, timeout=30: 0, True),
    ],
)
def test_a_changed_signature_loses_a_fact(changed, breaks):
    before = set(surface.callable_facts("run", lambda code, timeout=30, *, quiet=False: 0))
    assert bool(before - set(surface.callable_facts("run", changed))) == breaks
