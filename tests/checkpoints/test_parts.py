"""How the host cuts a stream of variables, and what it reads of it."""

import json
import random

import pytest

from kernelpool.session.recovery import records
from kernelpool.session.temp_blob import Blob


def record(*blocks):
    return b"".join(len(block).to_bytes(4, "big") + block for block in (*blocks, b""))


def span(data):
    blob = Blob()
    blob.append(b"before" + data)
    return blob.last(len(data))


def parts(data):
    found = [b"".join(part.chunks()) for part in records.split(span(data))]
    assert b"".join(found) == data
    assert len(found) <= records.MAX_PARTS
    return found


def test_large_records_and_blocks_give_the_same_parts_whatever_is_around_them():
    buffer, frames = b"b" * 300_000, record(*[b"f" * 65_536] * 100)
    first = parts(record(b"{}") + record(b"1") + frames + record(b"a", buffer, b"z"))
    second = parts(record(b"{ }") + record(b"22") * 9 + frames + record(b"aa", buffer, b"zz"))

    assert sum(len(part) for part in second if part not in first) < 200
    assert len(second) == 6


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\0",
        b"\xff" * 7,
        bytes(2**20),
        record(b"x" * 2**19)[:-9],
        random.Random(0).randbytes(99),
    ],
    ids=len,
)
def test_any_bytes_are_kept_whole(data):
    parts(data)

    assert records.unsaved(span(data)) == ()


def test_parts_are_bounded(monkeypatch):
    monkeypatch.setattr(records, "MAX_PARTS", 5)

    assert len(parts(record(*[b"x" * 2**18] * 9))) == 5


@pytest.mark.parametrize(
    ("lost", "expected"),
    [
        ([["a\n\x1b[31mb", "c" * 99], ["d"], [1, 2], "ef"], (("a b", "c" * 59 + "…"),)),
        ([["a", "b"]] * 2000, (("a", "b"),) * 1000),
        ({"a": "b"}, ()),
    ],
)
def test_unsaved_variables_are_sanitized(lost, expected):
    assert records.unsaved(span(record(json.dumps({"lost": lost}).encode()))) == expected
