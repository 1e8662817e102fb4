"""The main restrictions, each by its effect on a cell."""

import errno
import select
import socket

import pytest

from support.cells import evaluate


def test_cell_has_no_privileges_and_cannot_gain_any(shared_session):
    assert evaluate(shared_session, "import os; os.getuid(), os.geteuid()") == (10001, 10001)
    assert shared_session.run("os.setuid(0)").error.name == "PermissionError"
    status = evaluate(shared_session, "open('/proc/self/status').read()")
    assert "CapEff:\t0000000000000000" in status
    assert "CapBnd:\t0000000000000000" in status


def test_cell_cannot_make_a_user_namespace(shared_session):
    code = "import ctypes; ctypes.CDLL(None).unshare(0x10000000)"
    assert evaluate(shared_session, code) == -1


def test_cell_cannot_reach_a_listener_on_the_host(shared_session):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        code = f"import socket; socket.create_connection({listener.getsockname()}, timeout=5)"
        assert shared_session.run(code).status == "error"
        assert select.select([listener], [], [], 0)[0] == []


def test_cell_has_no_way_to_a_network(shared_session):
    # Either it can open no internet socket, or there is no interface for one to leave by.
    code = """
import socket
try:
    socket.socket().close()
    ways = {line.split(':')[0].strip() for line in open('/proc/net/dev') if ':' in line}
except OSError:
    ways = set()
[way for way in ways if way.startswith(('e', 'tap', 'veth', 'wl')) and way != 'erspan0']
"""
    assert evaluate(shared_session, code) == []


@pytest.mark.parametrize("path", ["'/x'", "'/etc/x'", "os.__file__ + '.x'"])
def test_root_is_read_only(shared_session, path):
    result = shared_session.run(f"import os; open({path}, 'w')")
    assert f"[Errno {errno.EROFS}]" in result.error.value
    assert "read-only" in result.notice


def test_nothing_runs_from_tmp(shared_session):
    code = "import shutil, subprocess; subprocess.run(shutil.copy(shutil.which('sh'), '/tmp'))"
    assert shared_session.run(code).error.name == "PermissionError"


def test_host_variables_stay_outside(shared_session):
    assert "only-on-the-host" not in evaluate(shared_session, "import os; repr(os.environ)")


def test_full_workspace_is_an_error_that_keeps_the_state(shared_session):
    code = "with open('big.bin', 'wb') as f:\n    for _ in range(129): f.write(bytes(2**20))"
    result = shared_session.run(code)
    shared_session.files.remove("big.bin")
    assert (result.status, result.error.name, result.state) == ("error", "OSError", "kept")
    assert "128 MiB" in result.notice


def test_open_files_are_limited(shared_session):
    result = shared_session.run("held = []\nfor _ in range(256): held.append(open('/dev/null'))")
    assert evaluate(shared_session, "count = len(held); held.clear(); count") > 200
    assert "Too many open files" in result.error.value


def test_threads_are_limited(shared_session):
    code = """
import threading
release = threading.Event()
threads = [threading.Thread(target=release.wait) for _ in range(128)]
try:
    for thread in threads: thread.start()
finally:
    release.set()
    for thread in threads: thread.ident and thread.join()
"""
    result = shared_session.run(code)
    assert result.status == "error"
    assert "Too many processes" in result.notice
