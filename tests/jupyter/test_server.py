"""A real jupyter_server, spoken to as JupyterLab does: REST, and the binary websocket."""

import json
import subprocess
from pathlib import Path

import httpx
import pytest
import websocket
from jupyter_client.session import Session
from jupyter_server.services.kernels.connection.base import (
    deserialize_msg_from_ws_v1,
    serialize_msg_to_ws_v1,
)

from support.waiting import eventually

HEADERS = {"Authorization": "token secret"}


@pytest.fixture
def server(installed, jupyter_home, programs, tmp_path):
    flags = ["--ip=127.0.0.1", "--port=0", "--allow-root", "--IdentityProvider.token=secret"]
    with subprocess.Popen([programs / "jupyter-server", *flags], cwd=tmp_path) as process:
        try:
            record = Path(jupyter_home["JUPYTER_RUNTIME_DIR"], f"jpserver-{process.pid}.json")
            url = json.loads(eventually(lambda: record.exists() and record.read_text()))["url"]
            with httpx.Client(base_url=url, headers=HEADERS, timeout=120, trust_env=False) as http:
                eventually(lambda: answers(http))
                yield http
        finally:
            process.terminate()


def answers(http):
    try:
        return http.get("api").is_success
    except httpx.ConnectError:
        return False


class Lab:
    def __init__(self, url):
        self.session = Session()
        self.socket = websocket.create_connection(
            f"{url.replace('http', 'ws', 1)}/channels?session_id={self.session.session}",
            header=HEADERS,
            subprotocols=["v1.kernel.websocket.jupyter.org"],
            http_no_proxy=["127.0.0.1"],
            timeout=120,
        )

    def send(self, kind, channel="shell", **content):
        message = self.session.msg(kind, content)
        self.socket.send_binary(serialize_msg_to_ws_v1(message, channel, self.session.pack))

    def execute(self, code):
        self.send("execute_request", code=code, silent=False, allow_stdin=True)

    def until(self, kind):
        while True:
            header, _, _, content = deserialize_msg_from_ws_v1(self.socket.recv())[1][:4]
            content = json.loads(content)
            assert content.get("execution_state") not in ("dead", "restarting")
            assert content.get("status") != "aborted"
            if json.loads(header)["msg_type"] == kind:
                return content


def test_a_notebook_in_jupyterlab_from_opening_to_shutdown(server):
    assert "kernelpool" in server.get("api/kernelspecs").json()["kernelspecs"]
    opening = {"path": "a.ipynb", "type": "notebook", "kernel": {"name": "kernelpool"}}
    opened = server.post("api/sessions", json=opening).raise_for_status().json()
    kernel = f"api/kernels/{opened['kernel']['id']}"
    lab = Lab(f"{server.base_url}{kernel}")

    lab.execute("answer = input('Well? '); answer")
    assert lab.until("input_request")["prompt"] == "Well? "
    lab.send("input_reply", "stdin", value="yes")
    assert lab.until("execute_result")["data"]["text/plain"] == "'yes'"
    lab.send("complete_request", code="answ", cursor_pos=4)
    assert lab.until("complete_reply")["matches"] == ["answer"]

    waiting = "import time; print('in'); time.sleep(600)"
    lab.execute(waiting)
    lab.until("stream")
    eventually(lambda: server.get(kernel).json()["execution_state"] == "busy")
    server.post(f"{kernel}/interrupt").raise_for_status()
    assert lab.until("error")["ename"] == "KeyboardInterrupt"
    assert lab.until("status")["execution_state"] == "idle"  # until then a new cell is aborted

    lab.execute(waiting)
    lab.until("stream")
    server.post(f"{kernel}/restart").raise_for_status()
    lab.socket.close()
    lab = Lab(f"{server.base_url}{kernel}")
    lab.execute("'answer' in dir()")
    result = lab.until("execute_result")
    assert (result["execution_count"], result["data"]["text/plain"]) == (1, "False")

    lab.socket.close()
    server.delete(f"api/sessions/{opened['id']}").raise_for_status()
    assert server.get("api/kernels").json() == []
