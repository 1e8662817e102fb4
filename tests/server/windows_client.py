"""Run by test_windows.py, on Windows' Python or on one that lacks what Windows lacks."""

import _thread
import asyncio
import contextlib
import errno
import io
import os
import sys
import threading
from pathlib import Path, PureWindowsPath

UNIX_MODULES = "fcntl grp pty pwd resource termios tty"
UNIX_NAMES = {
    "os": "fork register_at_fork getuid geteuid pread pwrite statvfs uname O_NOFOLLOW O_DIRECTORY",
    "signal": "SIGKILL SIGHUP SIGPIPE SIGUSR1",
    "socket": "AF_UNIX TCP_USER_TIMEOUT",
}

if sys.platform != "win32":
    # These choose their code by the platform as they load.
    for name in ("anyio._backends._asyncio", "httpcore", "httpx", "typer", "uuid"):
        __import__(name)
    asyncio.get_event_loop_policy()
    __import__("sysconfig").get_config_vars()
    pairs = sys.modules["socket"].socketpair
    sys.modules["socket"].socketpair = lambda: pairs(1)
    sys.modules.update(dict.fromkeys(UNIX_MODULES.split()))
    for module, names in UNIX_NAMES.items():
        for name in names.split():
            delattr(sys.modules[module], name)
    errno.errorcode[errno.ELOOP] = "WSAELOOP"
    sys.platform = "win32"

import kernelpool  # noqa: E402
from kernelpool.cli import main  # noqa: E402


def failure(call, *arguments):
    try:
        call(*arguments)
    except BaseException as error:
        return error
    raise AssertionError(f"{call.__name__}{arguments} did not fail")


def pool_says_to_use_wsl():
    assert "WSL" in str(failure(kernelpool.Pool))
    for command in (["demo"], ["run", "-c", "1"], ["image", "build"], ["prune"], ["doctor"]):
        said = io.StringIO()
        with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
            assert main(command) in (1, 125)
        assert "WSL" in said.getvalue(), (command, said.getvalue())


def files_go_both_ways(session):
    data = bytes(range(256)) * 2000  # with the bytes that a file in text mode would change
    Path("up/inner").mkdir(parents=True)
    Path("up/inner/a.bin").write_bytes(data)
    session.files.upload("up")
    assert session.files.read(PureWindowsPath(r"up\inner\a.bin")) == data
    assert (session.files.download("up", "down") / "inner/a.bin").read_bytes() == data
    session.run("import os; os.symlink('loop', 'loop')")
    assert failure(session.files.read, "loop/a").errno == errno.ELOOP
    session.files.remove("loop")


def no_name_leaves_the_folder_of_a_download(session):
    Path("out").mkdir()
    for name in (r"..\escaped", "C:escaped", "a.txt:stream", "nul", "CON.txt", ".. ", "a?"):
        session.files.write(f"odd/{name}", "x")
        for arguments in (("odd", "out"), (f"odd/{name}", "out"), (f"odd/{name}",)):
            assert "on Windows" in str(failure(session.files.download, *arguments)), arguments
        session.files.remove("odd")
    assert sorted(os.listdir()) + os.listdir("out") == ["down", "out", "up"]


def checkpoint_is_saved_and_restored(pool, session):
    session.run("x = 41")
    session.checkpoint().save("saved")
    with pool.lease(restore=kernelpool.Checkpoint.load("saved")) as copy:
        assert copy.run("x + 1").value == "42"
        assert copy.files.read("up/inner/a.bin") == Path("up/inner/a.bin").read_bytes()


def ctrl_c_ends_a_call(session):
    def press(_):
        threading.Timer(0.2, _thread.interrupt_main).start()  # once the caller waits again

    code = "import time; print(flush=True, end='began'); time.sleep(3600)"
    error = failure(lambda: session.run(code, timeout=3600, on_output=press))
    assert isinstance(error, KeyboardInterrupt), error


async def async_client_runs_a_cell():
    async with kernelpool.connect_async() as pool:
        assert (await pool.run("print('é')")).stdout == "é\n"


pool_says_to_use_wsl()
with kernelpool.connect() as pool, pool.lease() as session:
    files_go_both_ways(session)
    no_name_leaves_the_folder_of_a_download(session)
    checkpoint_is_saved_and_restored(pool, session)
    ctrl_c_ends_a_call(session)
    assert main(["ps"]) == 0
asyncio.run(async_client_runs_a_cell())
print("done")
