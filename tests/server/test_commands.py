"""What the routes for commands and contexts do besides what connect() asks of them."""

import json

import pytest

from support.waiting import eventually

EVENTS = {"Accept": "text/event-stream"}
ROUTE = "/v1/sessions/commands"


@pytest.fixture(scope="module")
def http(server):
    yield server.http
    server.http.delete(ROUTE)


def execute(http, command, **options):
    return http.post(f"{ROUTE}/exec", json={"command": command}, **options).json()


def test_hanging_up_kills_a_command_and_a_repeated_one_runs_once(http):
    body = {"command": "echo begun; sleep 987"}
    with http.stream("POST", f"{ROUTE}/exec", json=body, headers=EVENTS) as stream:
        assert next(stream.iter_lines()) == "event: output"
    eventually(lambda: "987" not in execute(http, "cat /proc/[0-9]*/cmdline")["stdout"])

    once = {"Idempotency-Key": "append"}
    results = [execute(http, "echo x >> log; cat log", headers=once) for _ in range(2)]
    assert [result["stdout"] for result in results] == ["x\n", "x\n"]


def test_background_output_is_resumed_from_an_offset(http):
    started = http.post(f"{ROUTE}/processes", json={"command": "echo one; cat"})
    route = f"{ROUTE}/processes/{started.json()['id']}"
    page = http.get(f"{route}/outputs?wait=30").json()
    assert (page["outputs"][0]["text"], page["next"], page["done"]) == ("one\n", 4, False)
    assert http.post(f"{route}/stdin?close=true", content=b"two").status_code == 204

    lines = http.get(f"{route}/outputs?since=4", headers=EVENTS).text.splitlines()
    output, result = (json.loads(line[6:]) for line in lines if line.startswith("data: "))
    assert (output["text"], result["stdout"]) == ("two", "one\ntwo")
    assert http.post(f"{route}/stdin", content=b"more").status_code == 409
    assert http.post(f"{route}/kill").status_code == 204


@pytest.mark.parametrize(
    ("path", "body", "status", "said"),
    [
        ("exec", {"command": []}, 400, "program's name"),
        ("exec", {"command": "cat", "stdin_base64": "*"}, 400, "not base64"),
        ("exec", {"command": "cat", "stdin": "", "stdin_base64": ""}, 400, "not both"),
        ("exec", {"command": "x" * 2**17}, 413, "128 KiB"),
        ("exec", {"command": "ls", "cwd": "nowhere"}, 404, "cwd must be a folder"),
        ("processes/none/kill", {}, 404, "No process"),
        ("run", {"code": "1", "context": "none"}, 404, "no context"),
        ("run", {"code": "1", "context": "a", "language": "bash"}, 400, "not both"),
        ("contexts", {"language": "a b"}, 400, "must be a name"),
    ],
)
def test_bad_request_is_told_its_fault(http, path, body, status, said):
    reply = http.post(f"{ROUTE}/{path}", json=body)
    assert reply.status_code == status and said in reply.json()["error"]["message"]
