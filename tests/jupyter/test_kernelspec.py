"""The installed kernel, driven by jupyter_client, nbclient, papermill and jupyter console."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pexpect
import pytest
from jupyter_client import KernelManager
from nbformat.v4 import new_code_cell, new_notebook

from kernelpool import BackendError
from support.waiting import eventually

pytestmark = pytest.mark.usefixtures("installed")

WHERE = "import os; print(os.getuid(), os.getcwd(), os.environ['GREETING'])"
SANDBOXED = "10001 /workspace hello\n"


def printed(client, code, **options):
    messages = []
    client.execute_interactive(code, output_hook=messages.append, timeout=120, **options)
    return "".join(m["content"]["text"] for m in messages if m["msg_type"] == "stream")


def next_of(get, kind):
    while (message := get(timeout=120))["msg_type"] != kind:
        pass
    return message


def containers(marker):
    """Ours is the one in which a cell has started a process that is named for the test."""
    docker = ["docker", "ps", "--quiet", "--filter", "label=kernelpool"]
    for name in subprocess.check_output(docker, text=True).split():
        if marker in subprocess.run(["docker", "top", name], capture_output=True, text=True).stdout:
            yield name


@pytest.fixture
def start():
    started = []

    def start(name="kernelpool", manager=None, **options):
        manager = manager or KernelManager(kernel_name=name)
        manager.start_kernel(**options)
        started.append((manager, client := manager.client()))
        client.start_channels()
        client.wait_for_ready(120)
        return manager, client

    yield start
    for manager, client in started:
        client.stop_channels()
        manager.shutdown_kernel()


@pytest.fixture
def variant(installed):
    """A copy of the installed kernel, with a change to its spec."""
    folder = installed.with_name("variant")
    shutil.copytree(installed, folder)

    def make(change):
        spec = json.loads((folder / "kernel.json").read_text())
        change(spec)
        (folder / "kernel.json").write_text(json.dumps(spec))
        return folder.name

    yield make
    shutil.rmtree(folder)


def test_input_comms_interrupt_and_restart_work_over_encrypted_sockets(start):
    manager = KernelManager(kernel_name="kernelpool", transport_encryption="required")
    manager, client = start(manager=manager)
    assert printed(client, WHERE) == SANDBOXED

    reply = lambda message: client.input(message["content"]["prompt"].upper())  # noqa: E731
    assert printed(client, "print(input('é?'))", allow_stdin=True, stdin_hook=reply) == "É?\n"

    printed(
        client,
        "import comm\n"
        "def opened(c, _):\n"
        "    c.on_msg(lambda m: c.send({'n': 1}, buffers=[bytes(m['buffers'][0])[::-1]]))\n"
        "comm.get_comm_manager().register_target('mirror', opened)",
    )
    data = os.urandom(300_000)
    send, socket = client.session.send, client.shell_channel.socket
    send(socket, "comm_open", {"comm_id": "c", "target_name": "mirror", "data": {}})
    sent = send(socket, "comm_msg", {"comm_id": "c", "data": {}}, buffers=[data])
    echo = next_of(client.get_iopub_msg, "comm_msg")
    assert echo["parent_header"]["msg_id"] == sent["msg_id"]
    assert [bytes(buffer) for buffer in echo["buffers"]] == [data[::-1]]
    assert client.comm_info(reply=True)["content"]["comms"] == {"c": {"target_name": "mirror"}}

    client.execute("import time; x = 1; print('in'); time.sleep(600)")
    next_of(client.get_iopub_msg, "stream")
    manager.interrupt_kernel()
    assert next_of(client.get_shell_msg, "execute_reply")["content"]["ename"] == "KeyboardInterrupt"
    assert printed(client, "print(x)") == "1\n"

    process = manager.provisioner.process
    manager.restart_kernel()
    assert process.returncode == 0  # it left when asked, and was not killed
    client.wait_for_ready(120)
    assert printed(client, "print('x' in dir())") == "False\n"


def test_without_the_provisioner_it_is_still_a_sandbox(start, variant, tmp_path):
    (tmp_path / "zmq.py").write_text("raise SystemExit('imported from the notebook folder')")
    _, client = start(variant(lambda spec: spec.pop("metadata")), cwd=tmp_path)
    assert printed(client, WHERE) == SANDBOXED


def test_a_relative_mount_does_not_follow_the_notebook(start, tmp_path):
    (tmp_path / "data/private").mkdir(parents=True)
    _, client = start(cwd=tmp_path)
    assert printed(client, "import os; print(os.listdir('/data'))") == "['chosen']\n"


def test_a_kernel_that_cannot_start_raises_the_reason(start, variant, tmp_path):
    settings = tmp_path / "settings.json"
    settings.write_text(json.dumps({"setup": "raise RuntimeError('no licence')"}))
    with pytest.raises(BackendError, match="no licence"):
        start(variant(lambda spec: spec.update(argv=[*spec["argv"][:-1], str(settings)])))


def test_nothing_outlives_a_killed_jupyter():
    marker = f"sleep 600.{os.getpid()}"
    program = (
        "import sys; from jupyter_client.manager import start_new_kernel\n"
        "manager, client = start_new_kernel(kernel_name='kernelpool')\n"
        f"client.execute('import subprocess; subprocess.run({json.dumps(marker.split())})')\n"
        "sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as jupyter:
        container = eventually(lambda: next(containers(marker), None))
        jupyter.kill()
        jupyter.stdout.read()  # the kernel's process shares this pipe, so its end is that one's
    inspect = ["docker", "inspect", container]
    eventually(lambda: subprocess.run(inspect, capture_output=True).returncode)


def test_nbclient_sees_the_cause_of_a_death_and_can_go_on():
    sources = [WHERE, "open('kept', 'w').write('k')", "x = b'x' * 2**30", "open('kept').read()"]
    notebook = new_notebook(cells=[new_code_cell(source) for source in sources])
    nbclient.execute(notebook, kernel_name="kernelpool", allow_errors=True)
    nbformat.validate(notebook)
    where, _, death, after = (cell.outputs[0] for cell in notebook.cells)
    assert where.text == SANDBOXED
    assert death.ename == "OutOfMemory" and "256 MiB" in death.evalue
    assert (after.execution_count, after.data["text/plain"]) == (4, "'k'")


def test_papermill_passes_parameters(command, tmp_path):
    cells = [new_code_cell("n = 1", metadata={"tags": ["parameters"]})]
    cells += [new_code_cell("n * 2"), new_code_cell(WHERE)]
    notebook = new_notebook(cells=cells, metadata={"language_info": {"name": "python"}})
    nbformat.write(notebook, tmp_path / "in.ipynb")
    arguments = ("in.ipynb", "out.ipynb", "-k", "kernelpool", "-p", "n", 21)
    done = command(*arguments, program="papermill", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    *_, doubled, where = nbformat.read(tmp_path / "out.ipynb", 4).cells
    assert (doubled.outputs[0].data["text/plain"], where.outputs[0].text) == ("42", SANDBOXED)


def test_jupyter_console_runs_a_cell_and_leaves(programs):
    arguments = ["--kernel", "kernelpool", "--simple-prompt"]
    with pexpect.spawn(str(programs / "jupyter-console"), arguments, timeout=120) as console:
        console.expect_exact("In [1]")
        console.sendline(WHERE)
        console.expect_exact(SANDBOXED.strip())
        console.expect_exact("In [2]")
        console.sendline("exit")
        console.expect(pexpect.EOF)
    assert console.exitstatus == 0


def test_install_keeps_secrets_private_and_other_kernels_whole(command, installed):
    assert (installed / "settings.json").stat().st_mode & 0o077 == 0
    assert "hello" not in (installed / "kernel.json").read_text()

    other = installed.with_name("other")
    other.mkdir()
    (other / "kernel.json").write_text('{"argv": ["R"]}')
    for name, cause in [("other", "another kernel"), ("../up", "not a kernel's name")]:
        done = command("kernelspec", "install", "--name", name)
        assert (done.returncode, done.stderr.count("\n")) == (2, 1) and cause in done.stderr
    assert (other / "kernel.json").read_text() == '{"argv": ["R"]}'
    shutil.rmtree(other)


def test_kernelspec_that_a_release_installed_starts_with_its_settings(installed, start):
    """The files are as that release wrote them, but for two paths. Never write them again."""
    folder = installed.with_name("released")
    shutil.copytree(Path(__file__).with_name("released_kernelspec"), folder)
    spec = (folder / "kernel.json").read_text()
    spec = spec.replace("PYTHON", sys.executable).replace("FOLDER", str(folder))
    (folder / "kernel.json").write_text(spec)
    _, client = start("released")
    assert printed(client, WHERE) == SANDBOXED
    size = "disk = os.statvfs('.'); print(disk.f_blocks * disk.f_frsize)"
    assert printed(client, size) == f"{64 * 2**20}\n"
