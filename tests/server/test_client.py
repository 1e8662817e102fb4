"""What `connect` adds to the contract that tests/contract holds it to."""

import asyncio
import gc
import http.server
import json
import os
import socket
import subprocess
import sys
import threading

import pytest

from kernelpool import (
    BackendError,
    Closed,
    LimitExceeded,
    PoolBusy,
    Session,
    connect,
    connect_async,
)
from kernelpool.api.protocols import SessionCore
from support.cells import evaluate, running
from support.server import TOKEN
from support.waiting import eventually


@pytest.fixture(scope="module")
def remote(server):
    with connect(server.url, token=TOKEN) as pool:
        yield pool


@pytest.fixture(scope="module")
def chat(remote):
    return remote.lease("chat")


def test_remote_session_is_the_public_class_over_a_core_with_the_whole_protocol(chat):
    assert type(chat) is Session
    wanted = {name for name in dir(SessionCore) if not name.startswith("_")}
    assert "start" in wanted
    assert wanted <= set(dir(chat._core))


@pytest.mark.parametrize("key", ["..", "/a/../files/b/", "%2E%2e %zz+?#;é🙂", "鍵" * 256], ids=len)
def test_any_key_survives_the_url(remote, key):
    session = remote.lease(key)
    session.files.write("key", key)
    assert remote.get(key) is session
    assert remote.get(key).files.read("key").decode() == session.key == key
    session.close()
    assert remote.get(key) is None


def test_handle_of_an_ended_lease_never_reaches_the_next_of_its_key(server, remote):
    with connect(server.url, token=TOKEN) as second:
        old = second.lease("reused")
        remote.lease("reused").close()
        new = remote.lease("reused")
        with pytest.raises(Closed, match="closed"):
            old.run("1")
        old.close()
    assert evaluate(new, "1") == 1
    new.close()


def test_fork_and_checkpoint_cross_the_wire(remote, chat):
    evaluate(chat, "total = 5; _ = open('note', 'w').write('kept')")
    checkpoint = chat.checkpoint()
    with chat.fork() as fork:
        assert (fork.key, evaluate(fork, "total += 1; total")) == (None, 6)
    assert evaluate(chat, "total") == 5
    restored = remote.lease("a b+c&d", restore=checkpoint)
    assert (restored.key, evaluate(restored, "total")) == ("a b+c&d", 5)
    assert restored.files.read("note") == b"kept"
    restored.close()
    with pytest.raises(ValueError, match="key"):
        remote.lease("chat", restore=checkpoint)
    assert chat.notebook().cells[-1].source == "total"
    assert "512 MiB" in remote.describe()


def test_folder_keeps_odd_names_empty_things_and_the_executable_bit(chat, tmp_path):
    odd = os.fsdecode(b"latin-\xe9")
    (tmp_path / "up" / odd / "empty").mkdir(parents=True)
    (tmp_path / "up" / odd / "line\nbreak").touch(0o755)
    chat.files.upload(tmp_path / "up")
    assert evaluate(chat, r"import os; os.access(b'up/latin-\xe9/line\nbreak', os.X_OK)")
    chat.files.download(f"up/{odd}", tmp_path / "down")
    assert sorted(os.listdir(tmp_path / "down")) == ["empty", "line\nbreak"]
    assert not os.access(tmp_path / "down/line\nbreak", os.X_OK)


def test_sparse_files_cannot_fill_the_clients_disk(chat, tmp_path):
    code = "import os; os.mkdir('holes')\nfor n in '123': open(f'holes/{n}', 'w').truncate(10**8)"
    evaluate(chat, code)
    with pytest.raises(LimitExceeded):
        chat.files.download("holes", tmp_path)
    assert os.listdir(tmp_path) == []
    chat.files.remove("holes")


def test_callback_that_raises_stops_the_cell(chat):
    with pytest.raises(ZeroDivisionError):
        chat.run("import time; print(); time.sleep(600)", timeout=600, on_output=lambda _: 1 / 0)
    assert evaluate(chat, "1") == 1


async def test_cells_run_in_the_order_of_their_calls(server):
    pool = await connect_async(server.url, token=TOKEN)
    session = await pool.lease("chat")
    await session.run("order = []")
    # The longer the body, the later it would arrive.
    await asyncio.gather(*(session.run(f"order += [{n}] #{'#' * 9**n}") for n in (6, 3, 0)))
    assert (await session.run("order")).value == "[6, 3, 0]"
    await pool.close()


def test_killed_client_leaves_only_its_keyed_session(server, remote):
    before = len(remote.sessions())
    code = (
        "import kernelpool, sys; assert 'httpx' not in sys.modules\n"
        "pool = kernelpool.connect(); pool.lease(), pool.lease('survivor')\n"
        "print(len(pool.sessions()), flush=True); input()"
    )
    env = os.environ | {"KERNELPOOL_URL": server.url, "KERNELPOOL_TOKEN": TOKEN}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], env=env, **pipes) as client:
        assert int(client.stdout.readline()) == before + 2
        client.kill()
    eventually(lambda: len(remote.sessions()) == before + 1)
    remote.get("survivor").close()


def test_closing_the_client_ends_its_calls_and_its_unkeyed_leases(server, remote, chat):
    before = len(remote.sessions())
    pool = connect(server.url, token=TOKEN)
    unkeyed, cell = pool.lease(), running(pool.lease("chat"))
    pool.close()
    assert len(remote.sessions()) == before
    for call in (cell.result, unkeyed.variables, pool.sessions):
        with pytest.raises(Closed):
            call()
    assert evaluate(chat, "1") == 1


def test_full_pool_and_expiry_raise_what_a_local_pool_does(make_server):
    server = make_server(warm=0, max_sessions=1, max_waiting=0)
    with connect(server.url, token=TOKEN) as pool:
        session = pool.lease("only")
        with pytest.raises(PoolBusy) as busy:
            pool.lease()
        assert (busy.value.leased, busy.value.max_sessions) == (1, 1)

        async def expire():
            (await server.service.pool.sessions())[0]._on_expiry("idle")

        server.call(expire)
        with pytest.raises(Closed, match="without use") as closed:
            session.run("1")
        assert closed.value.reason == "idle"


def test_mistakes_are_named_at_once(server, remote, monkeypatch):
    monkeypatch.delenv("KERNELPOOL_TOKEN", raising=False)
    with pytest.raises(ValueError, match="tools"):
        remote.lease("chat", tools={"search": print})
    with pytest.raises(ValueError, match="KERNELPOOL_TOKEN"):
        connect(server.url)
    with pytest.raises(ValueError, match="http://"):
        connect(f"127.0.0.1:{server.port}", token=TOKEN)
    with pytest.raises(BackendError, match="refused the token"):
        connect(server.url, token="wrong")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(BackendError, match="kernelpool serve"):
            connect(f"http://127.0.0.1:{deaf.getsockname()[1]}", token=TOKEN)


@pytest.fixture(scope="module")
def liar():
    """A service that lists whatever the test says, and sends ten bytes for any file."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            about = {"limits": {}, "key": "k", "name": "k", "lease": "1", "sandbox_id": "s"}
            body = json.dumps(about | {"files": self.server.files, "skipped": 0}).encode()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"0123456789" if "/files/" in self.path else body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as fake:
        fake.files = []
        threading.Thread(target=fake.serve_forever).start()
        with connect(f"http://127.0.0.1:{fake.server_port}", token=TOKEN) as pool:
            yield fake, pool.get("k").files
        fake.shutdown()


@pytest.mark.parametrize(
    ("path", "size"),
    [
        *((path, 1) for path in ("d/../out", "../out", "d//out", "out", "d/link/out", "d/\0", 7)),
        *(("d/a", size) for size in (-1, "1", 11)),
    ],
)
def test_services_file_names_and_sizes_are_not_trusted(liar, tmp_path, path, size):
    fake, files = liar
    (tmp_path / "into").mkdir()
    (tmp_path / "into/link").symlink_to(tmp_path)
    fake.files = [{"path": "d/a", "size": 4, "type": "file"}]
    files.download("d", tmp_path / "into")
    fake.files = [{"path": path, "size": size, "type": "file"}]
    with pytest.raises(OSError, match=r"listed|links|shrank"):
        files.download("d", tmp_path / "into")
    assert os.listdir(tmp_path) == ["into"]
    assert sorted(os.listdir(tmp_path / "into")) == ["a", "link"]
    assert (tmp_path / "into/a").read_text() == "0123"


def test_handle_that_woke_its_session_does_not_reach_the_keys_next_one(make_server, tmp_path):
    server = make_server(store=tmp_path / "store", max_sessions=1)
    with connect(server.url, token=TOKEN) as pool:
        chat = pool.lease("chat")
        evaluate(chat, "x = 1")
        pool.lease().close()  # which suspends the first, to make room
        gc.collect()  # now only the store has it
        assert evaluate(chat, "x") == 1
        assert pool.get("chat") is chat
        server.http.delete("/v1/sessions/chat").raise_for_status()
        pool.lease("chat")
        with pytest.raises(Closed, match="was closed"):
            chat.run("1")


def test_log_names_a_session_with_no_key_whose_cell_ends_after_it(remote, caplog):
    caplog.set_level("INFO", "kernelpool.server")
    session = remote.lease()
    cell = running(session)
    session.close()
    assert cell.result().status == "interrupted"
    logged = [r for r in caplog.records if r.msg in ("lease", "cell", "lease_end")]
    names = {record.msg: record.fields.get("session") for record in logged}
    assert names["lease"].startswith("~")
    assert names["cell"] == names["lease_end"] == names["lease"]
