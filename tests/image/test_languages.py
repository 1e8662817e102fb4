"""Deno and R, on images built as docs/guides/languages.md says."""

import json
import subprocess
import sys
import uuid

import docker
import pytest

from kernelpool import Limits
from kernelpool.arguments import CellArguments
from kernelpool.sync.session import local_session
from support.cells import running
from support.needs import need_program

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def build(*options):
    command = [sys.executable, "-m", "kernelpool", "image", "build", "--backend=docker", *options]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def open_session(make_pool, image):
    options = {"backend": "docker", "snapshot": False, "warm": 0, "limits": Limits()}
    return make_pool(image=image, **options).lease()


def with_env(session, code, language, env):
    core, portal = local_session(session)
    cell = CellArguments(code, language=language, env=env)
    return portal.relay(lambda sink: core.start(cell, sink), None)


def test_deno_runs_javascript_and_typescript(make_pool):
    session = open_session(make_pool, build("--minimal", "--with", "deno"))
    assert session.languages() == ["javascript", "python", "typescript"]
    session.files.write("n", "6")
    session.run("const n: number = +await Deno.readTextFile('n')", language="ts")
    for at in range(100):  # it says that it is idle before its output has left
        result = session.run(f"console.log({at}); n * 7", language="typescript")
        assert (result.stdout, result.value) == (f"{at}\n", "42")

    mixed = "console.log(1); process.stdout.write('é'.repeat(99999)); console.log(2)"
    assert session.run(mixed, language="ts").stdout == f"1\n{'é' * 99999}2\n"
    assert session.run("n", language="js").error.name == "ReferenceError"
    result = with_env(session, "var kept = 1; console.log(process.env.X)", "js", {"X": "é'\n"})
    assert result.stdout == "é'\n\n"
    assert session.run("'X' in process.env", language="js").value == "false"
    cell = running(session, "console.log('started'); while (true) {}", language="js")
    session.interrupt()
    assert (cell.result().status, cell.result().state) == ("interrupted", "kept")
    assert session.run("kept", language="js").value == "1"

    hog = "const rows = []; while (true) rows.push(new Uint8Array(1e7).fill(1))"
    assert session.run(hog, language="js").status == "oom"
    assert session.run("n", language="ts").value == "6"


@pytest.fixture
def r_image(tmp_path):
    create = [need_program("micromamba"), "create", "-y", "-q", "-c", "conda-forge", "r-irkernel"]
    subprocess.run([*create, "-p", tmp_path / "r", "--relocate-prefix", "/opt/r"], check=True)
    start = ["/opt/r/bin/R", "--slave", "-e", "IRkernel::main()", "--args", "{connection_file}"]
    spec = {"argv": start, "display_name": "R", "language": "R"}
    (tmp_path / "kernel.json").write_text(json.dumps(spec))
    (tmp_path / "Dockerfile").write_text(
        f"FROM {build()}\nCOPY r /opt/r\nCOPY kernel.json /usr/local/share/jupyter/kernels/ir/\n"
    )
    tag = f"kernelpool-test-r:{uuid.uuid4().hex[:8]}"
    client = docker.from_env(timeout=1200)
    client.images.build(path=str(tmp_path), tag=tag, rm=True)
    subprocess.run(["rm", "-rf", tmp_path / "r"], check=True)
    yield tag
    client.images.remove(tag, force=True)
    client.close()


def test_r_runs_on_a_custom_image(r_image, make_pool):
    session = open_session(make_pool, r_image)
    assert session.languages() == ["bash", "python", "r"]
    session.files.write("sales.csv", "total\n8\n4\n")
    result = session.run("sales <- read.csv('sales.csv'); cat(sum(sales$total))", language="R")
    assert (result.status, result.stdout, result.notice) == ("ok", "12", None)
    assert session.run("plot(sales$total)", language="r").images[0].mime == "image/png"
    assert "no such" in session.run("stop('no such')", language="r").error.value
    assert with_env(session, "cat(Sys.getenv('X'))", "r", {"X": "a'\"b"}).stdout == "a'\"b"
    assert session.run("cat(Sys.getenv('X', 'unset'))", language="r").stdout == "unset"

    cell = running(session, "print('started'); flush.console(); Sys.sleep(600)", language="r")
    session.interrupt()
    assert (cell.result().status, cell.result().state) == ("interrupted", "kept")
    result = session.run("repeat {}", language="r", timeout=1)
    assert (result.status, result.state, result.workspace) == ("timeout", "lost", "kept")
