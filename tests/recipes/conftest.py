"""Recipes run unchanged, as scripts. Their own API client talks to a scripted model on loopback."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples" / "agents"

NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "LOGFIRE_SEND_TO_LOGFIRE": "false",
    "OTEL_SDK_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def responses_reply(request, step, number):
    """A step is code to run, or a function from the last tool result's text to an answer."""
    item = {"id": f"item_{number}", "status": "completed"}
    if isinstance(step, str):
        item |= {"type": "function_call", "call_id": f"call_{number}", "name": "run_python"}
        item["arguments"] = json.dumps({"code": step})
    else:
        output = [item["output"] for item in request["input"] if "output" in item][-1]
        text = step(output if isinstance(output, str) else output[0]["text"])
        content = [{"type": "output_text", "text": text, "annotations": []}]
        item |= {"type": "message", "role": "assistant", "content": content}
    return {"object": "response", "created_at": 1, "status": "completed", "output": [item]}


def chat_reply(request, step, number):
    message = {"role": "assistant", "content": f"Thought: next.\n<code>\n{step}\n</code>"}
    return {
        "object": "chat.completion",
        "choices": [{"index": 0, "finish_reason": "stop", "message": message}],
        "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2},
    }


class ScriptedModel(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        number = len(self.server.requests)
        self.server.requests.append(request)
        write = {"/v1/responses": responses_reply, "/v1/chat/completions": chat_reply}[self.path]
        reply = write(request, self.server.steps[number], number)
        body = json.dumps(reply | {"id": f"resp_{number}", "model": request["model"]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def run_recipe(tmp_path):
    """Returns the lines that the recipe printed, and the requests that the model got."""

    def run(name, *arguments, steps=()):
        with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedModel) as server:
            server.steps, server.requests = steps, []
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            port = server.server_port
            env = {
                name: value
                for name, value in os.environ.items()
                if not name.upper().endswith("_PROXY") and not name.startswith(("OPENAI", "LANGS"))
            }
            env |= {"OPENAI_BASE_URL": f"http://127.0.0.1:{port}/v1", "OPENAI_API_KEY": "none"}
            env["CHEAP_POOLS"] = "1" if steps else ""
            confined = [sys.executable, Path(__file__).with_name("confined.py"), str(port)]
            try:
                done = subprocess.run(
                    [*confined, EXAMPLES / name, *arguments],
                    cwd=tmp_path,
                    env=env | NO_TELEMETRY,
                    capture_output=True,
                    text=True,
                    timeout=280,
                )
            finally:
                server.shutdown()
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
        assert len(server.requests) == len(steps)
        return done.stdout.splitlines(), server.requests

    return run
