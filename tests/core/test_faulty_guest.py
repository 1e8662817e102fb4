"""A guest that breaks the protocol, in a real container, costs only its own sandbox."""

import contextlib
import tracemalloc

import pytest

from kernelpool import BackendError, LimitExceeded, Limits, Pool
from kernelpool.config import Settings
from kernelpool.kernel import launch
from support.cells import evaluate
from support.containers import exists
from support.waiting import eventually

# A supervisor that runs each cell itself, so a cell's code can say anything to the host.
PUPPET = """
import os, struct, time
from .frames import *
from .system import write_all

def raw(data): write_all(1, data)
def send(*frame): raw(encode(*frame))
def table(*rows): return dump({"rows": [row + [0] * (len(row) == 4) for row in rows]})
def forever(data):
    while True: raw(data)

answers = {"list": lambda call: table()}

def main(config):
    global id
    decoder = Decoder(config["max_body"])
    while data := os.read(0, 65536):
        for frame in decoder.feed(data):
            id = frame.id
            if frame.kind == CALL:
                send(RETURN, id, {}, answers.get(frame.meta["op"], lambda call: b"")(frame.meta))
            elif frame.kind == REQUEST:
                exec(load(frame.body).get("code", ""), globals())
                if "hush" not in globals(): send(DONE, id, {}, dump({"status": "ok"}))
"""

LIES = {
    "garbage": "raw(b'Traceback (most recent call last):')",
    "huge-frame": "raw(struct.pack('!BIII', STDOUT, 0, 0, 2**32 - 1)); forever(bytes(2**20))",
    "broken-json": "send(MESSAGE, 0, {'type': 'error'}, b'{')",
    "deep-json": "send(MESSAGE, 0, {'type': 'error'}, b'[' * 90_000)",
    "endless-text": "forever(encode(STDOUT, body=b'x' * 2**19))",
    "endless-crumbs": "forever(encode(STDOUT, body=b'x') * 1000)",
    "endless-outputs": "forever(encode(MESSAGE, 0, {'type': 'display_data'}, b'{}') * 100)",
    "wrong-reply": "send(DONE, id + 1, {}, b'{}')",
    "unasked-answer": "send(RETURN, 12345)",
    "false-cause": "send(DIED, id, {'cause': 'closed'})",
    "changed-file-outside": "send(CHANGES, id, {}, table(['../x', 1]))",
}

FILE, FOLDER, LINK = 0o100644, 0o40755, 0o120777


@contextlib.contextmanager
def swapped(supervisor):
    sources = launch.guest_sources() | {"_kernelpool.supervisor": supervisor}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "guest_sources", lambda: sources)
        yield


@pytest.fixture(scope="module")
def pair(pool, pool_options):
    """Two sessions of one pool: one with the real guest, and one whose guests are all puppets."""
    pool.wait()  # else the shared pool's refill could get a puppet
    limits = Limits(memory="256m", output="64k", rich_output="1m")
    with Pool(**pool_options | {"warm": 0, "limits": limits, "snapshot": False}) as own:
        neighbour = own.lease()
        evaluate(neighbour, "x = 1")
        with swapped(PUPPET):
            yield neighbour, own.lease()


@pytest.fixture
def puppet(pair):
    neighbour, session = pair
    assert session.run("").ok
    tracemalloc.start()
    try:
        yield session
        assert tracemalloc.get_traced_memory()[1] < 100 * 2**20
    finally:
        tracemalloc.stop()
    assert evaluate(neighbour, "x") == 1


@pytest.mark.parametrize("code", LIES.values(), ids=LIES)
def test_guest_that_breaks_the_protocol_is_destroyed(puppet, code):
    container, seen = puppet.sandbox_id, []
    result = puppet.run(code, on_output=seen.append)
    assert (result.status, result.state, result.workspace) == ("crashed", "lost", "lost")
    assert "destroyed because it sent" in result.notice
    eventually(lambda: not exists(container))


@pytest.mark.parametrize(
    "code",
    [
        "raw(encode(STDOUT, body=b'xx')[:-1]); time.sleep(600)",
        "forever(encode(STDOUT, 0, {'padding': 'x' * 60_000}))",
    ],
    ids=["half-a-frame", "endless-padding"],
)
def test_guest_that_never_finishes_is_destroyed_at_the_deadline(puppet, code):
    container = puppet.sandbox_id
    result = puppet.run(code, timeout=0.5)
    assert result.status in ("timeout", "crashed")
    assert result.state == "lost"
    eventually(lambda: not exists(container))


@pytest.mark.parametrize("name", ["../x", "{tmp}/x", "a/../../x"])
def test_listed_name_that_leaves_the_folder_writes_nothing(puppet, tmp_path, name):
    container, row = puppet.sandbox_id, [name.format(tmp=tmp_path), FILE, 0, 0]
    puppet.run(f"answers['list'] = lambda call: table({row})")
    with pytest.raises(OSError, match="leaves the workspace"):
        puppet.files.download(".", tmp_path / "into")
    assert list(tmp_path.iterdir()) == []
    eventually(lambda: not exists(container))


def test_listed_link_and_device_are_never_made_on_the_host(puppet, tmp_path):
    rows = [["link", LINK, 0, 0], ["device", 0o20666, 0, 0], ["link/f", FILE | 0o6777, 0, 0]]
    puppet.run(f"answers['list'] = lambda call: table(*{rows})")
    puppet.files.download(".", tmp_path)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["f", "link"]
    assert not (tmp_path / "link").is_symlink()
    assert (tmp_path / "link/f").stat().st_mode & 0o7111 == 0


def test_file_of_a_false_size_is_refused(puppet, tmp_path):
    puppet.run(f"answers['list'] = lambda call: table(['', {FILE}, 2**60, 0])")
    with pytest.raises(LimitExceeded):
        puppet.files.read("f")
    puppet.run(f"answers['list'] = lambda call: table(['', {FILE}, 1, 0])")
    puppet.run("answers['read'] = lambda call: bytes(2**20)")
    with pytest.raises(OSError, match="more of a file"):
        puppet.files.download("f", tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_guest_that_answers_just_in_time_cannot_stretch_a_file_call(puppet, monkeypatch):
    puppet.run(f"answers['list'] = lambda call: table(['', {FILE}, 2**24, 0])")
    puppet.run("answers['read'] = lambda call: time.sleep(0.45) or bytes(call['size'])")
    monkeypatch.setattr(Settings, "control_timeout", 0.6)
    with pytest.raises(TimeoutError):
        puppet.files.read("f")


@pytest.mark.parametrize(
    "listing", [f"table(['../x', {FOLDER}, 0, 0])", "time.sleep(600)"], ids=["outside", "silence"]
)
def test_files_of_a_guest_that_lists_them_badly_are_given_up(puppet, listing):
    code = f"answers['list'] = lambda call: {listing}\n"
    result = puppet.run(code + "send(DIED, id, {'cause': 'exit', 'status': 1})\nhush = True")
    assert (result.status, result.workspace) == ("crashed", "lost")


@pytest.mark.parametrize(
    ("start", "words"),
    [("import os; os.write(1, b'Welcome to this image!')", "cannot run"), ("", "not ready within")],
    ids=["banner", "silence"],
)
def test_guest_that_never_gets_ready_fails_the_opening(
    containers, make_pool, monkeypatch, start, words
):
    if not start:
        monkeypatch.setattr(launch, "START_SECONDS", 0.5)
    with (
        swapped(f"{start}\nimport time; time.sleep(600)"),
        pytest.raises(BackendError, match=words),
    ):
        make_pool()
    assert containers() == set()


@pytest.mark.parametrize("claim", [2**62, -1, 10**400, "1", 1.5, None], ids=lambda c: repr(c)[:9])
def test_usage_that_a_guest_claims_stays_within_its_limits(puppet, claim):
    meta = {"cpu_us": claim, "peak": claim}
    result = puppet.run(f"send(DONE, id, {meta!r}, dump({{'status': 'ok'}})); hush = 1")
    puppet.run("del hush")
    assert result.ok
    assert result.usage.peak_memory == (256 * 2**20 if claim == 2**62 else 0)
    assert 0 <= result.usage.cpu_seconds <= result.seconds + 0.21
