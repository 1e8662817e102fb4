"""`kernelpool serve` and `kernelpool ps`, as an operator runs them."""

import json
import re
import signal
import socket
import tracemalloc

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kernelpool import connect
from kernelpool.cli import main
from support import containers
from support.cells import LOOP, evaluate, running
from support.server import OTHER_TOKEN, TOKEN, Command
from support.waiting import eventually

SECRET = "words_of_the_user"


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = tmp_path_factory.mktemp("serve") / "kernelpool.toml"
    path.write_text(f'token = ["{TOKEN}", "{OTHER_TOKEN}"]\nmax_sessions = 3\nmemory = "2g"\n')
    return path


@pytest.fixture(scope="module")
def service(config):
    env = {"KERNELPOOL_MEMORY": "1g", "KERNELPOOL_LOG_LEVEL": "error"}
    with Command(config.parent, "--config", config, "--log-level=debug", env=env) as service:
        yield service


@pytest.fixture(scope="module")
def chat(service):
    with connect(service.url, token=TOKEN) as pool:
        yield pool.lease("chat <b>")


def get(service, path, token=TOKEN):
    headers = {"Authorization": f"Bearer {token}"}
    return httpx.get(service.url + path, headers=headers, trust_env=False, timeout=60)


def test_it_listens_on_loopback_with_settings_from_file_variables_and_flags(service):
    sockets = psutil.Process(service.process.pid).net_connections()
    assert [each.laddr.ip for each in sockets if each.status == "LISTEN"] == ["127.0.0.1"]
    pool = get(service, "/v1/pool").json()
    assert (pool["stats"]["max_sessions"], pool["limits"]["memory"]) == (3, 2**30)


def test_ps_lists_the_sessions_of_the_tokens_that_it_is_given(service, chat, config, capsys):
    assert main(["ps", "--config", str(config), "--url", service.url]) == 0
    heading, row, summary = capsys.readouterr().out.splitlines()
    assert heading.split() == ["SANDBOX", "STATE", "MEMORY", "KEY"]
    assert re.fullmatch(rf"{chat.sandbox_id[:12]} +idle \d+ s +\d+ MiB  chat <b>", row)
    assert summary.startswith("1 of 3 sessions")
    port = service.url.rpartition(":")[2]
    assert main(["ps", "--json", "--port", port, "--token", OTHER_TOKEN]) == 0
    assert json.loads(capsys.readouterr().out)["sessions"] == []


def test_large_file_passes_both_ways_in_flat_memory(service, chat, tmp_path):
    def peak():
        with open(f"/proc/{service.process.pid}/status") as status:
            return int(re.search(r"VmHWM:\s+(\d+)", status.read())[1]) * 1024

    size, before = 100 * 2**20, peak()
    with open(tmp_path / "large", "wb") as file:
        file.seek(size - 3)
        file.write(b"end")
    tracemalloc.start()
    try:
        chat.files.upload(tmp_path / "large")
        back = chat.files.download("large", tmp_path / "back")
        assert tracemalloc.get_traced_memory()[1] < size / 5
    finally:
        tracemalloc.stop()
    assert peak() - before < size / 5
    assert back.read_bytes() == (tmp_path / "large").read_bytes()
    chat.files.remove("large")


def test_metrics_and_logs_tell_what_happened_without_tokens_or_users_words(service, chat):
    chat.run(f"print('{SECRET}'); {SECRET}")
    chat.files.write(SECRET, SECRET)
    assert chat.run(LOOP, timeout=0.2).status == "timeout"
    get(service, f"/api/kernels?token={TOKEN}")
    get(service, f"/v1/sessions/x/files/{SECRET}", token=f"{SECRET}-token")
    headers = {"Authorization": f"Bearer {TOKEN}"}
    for path in ("/v1/run", "/mcp"):
        httpx.post(service.url + path, json={SECRET: SECRET}, headers=headers, trust_env=False)
    chat.close()

    text = get(service, "/metrics").text
    samples = {
        (sample.name.removeprefix("kernelpool_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert samples["warm",] == samples["leased",] == samples["waiting",] == 0
    assert samples["leases_total",] == samples["lease_wait_seconds_count",] == 1
    assert samples["cell_seconds_count", "error"] == samples["cell_seconds_count", "timeout"] == 1
    assert samples["cell_seconds_sum", "timeout"] >= 0.2
    assert samples["sandbox_ends_total", "timeout"] == samples["lease_ends_total", "closed"] == 1

    lines = [json.loads(line) for line in service.log().splitlines()]
    cells = [(line["session"], line["status"]) for line in lines if line["event"] == "cell"]
    assert cells == [("chat <b>", "error"), ("chat <b>", "timeout")]
    assert 401 in [line["status"] for line in lines if line["event"] == "request"]
    for secret in (SECRET, TOKEN, OTHER_TOKEN):
        assert secret not in service.log() + service.said + text


def test_sigterm_lets_a_cell_end_and_stores_sessions_which_wake_after_a_restart(tmp_path):
    arguments = ("--store", tmp_path / "store", "--token", TOKEN, "--token", OTHER_TOKEN)
    with Command(tmp_path, *arguments) as first, connect(first.url, token=TOKEN) as pool:
        session, unkeyed = pool.lease("chat"), pool.lease()
        sandboxes = [session.sandbox_id, unkeyed.sandbox_id]
        cell = running(session, "import time; print(); time.sleep(2); x = 42")
        first.process.terminate()
        eventually(lambda: "stopping" in first.log())
        refusal = get(first, "/healthz")
        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "5")
        assert cell.result().ok
        assert first.process.wait(120) == 0
        assert not any(map(containers.exists, sandboxes))
        assert {json.loads(line)["level"] for line in first.log().splitlines()} == {"info"}

        with Command(tmp_path, *arguments, port=first.url.rpartition(":")[2]) as second:
            assert get(second, "/v1/sessions/chat", OTHER_TOKEN).status_code == 404
            assert evaluate(session, "x") == 42
            assert pool.get("chat") is session


def test_made_token_is_printed_and_a_second_signal_does_not_wait(tmp_path):
    with Command(tmp_path, "--timeout=600", "--drain-timeout=600") as service:
        token = re.search(r"/#token=(\S+)", service.said)[1]
        with connect(service.url, token=token) as pool:
            session = pool.lease()
            sandbox, cell = session.sandbox_id, running(session)
            service.process.send_signal(signal.SIGINT)
            eventually(lambda: "stopping" in service.log())
            service.process.send_signal(signal.SIGINT)
            assert cell.result().status == "interrupted"
        assert service.process.wait(120) == 0
        assert not containers.exists(sandbox)
        assert token not in service.log()


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("prot = 1", "Did you mean 'port'"),
        ("port = 70000", "port=70000"),
        ("port = {taken}", "Address already in use"),
        ('token = "short"', "8 or more"),
        ('server_names = "https://a.example"', "no scheme"),
        ('log_level = "loud"', "debug, info"),
        ("drain_timeout = -1", "drain_timeout"),
    ],
)
def test_bad_setting_is_one_line(setting, cause, tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        (tmp_path / "bad.toml").write_text(setting.format(taken=taken.getsockname()[1]))
        assert main(["serve", "--config", str(tmp_path / "bad.toml")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
