"""Open WebUI in a browser, set up as docs/guides/chat-apps.md says. `run` starts it, offline.

With SCREENSHOT=docs/images/open-webui.png it takes that page's picture again.
"""

import json
import os
import socket
import subprocess
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from slow.open_webui.model import Model

from support.needs import need_program
from support.server import TOKEN, Command
from support.waiting import eventually

PORT = 8080


@pytest.fixture
def service(tmp_path):
    assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == []
    with Command(tmp_path, f"--token={TOKEN}", "--session-header=X-Chat-Id") as service:
        yield service


@pytest.fixture
def model():
    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


@pytest.fixture
def open_webui(service, model, tmp_path):
    connection = {
        "type": "mcp",
        "url": f"{service.url}/mcp",
        "path": "",
        "auth_type": "bearer",
        "key": TOKEN,
        "headers": {"X-Chat-Id": "{{USER_ID}}:{{CHAT_ID}}"},
        "config": {"enable": True},
        "info": {"id": "kernelpool", "name": "kernelpool"},
    }
    off = ["OLLAMA_API", "TITLE_GENERATION", "TAGS_GENERATION", "FOLLOW_UP_GENERATION"]
    env = {f"ENABLE_{name}": "false" for name in off} | {
        "PATH": os.environ["PATH"],
        "DATA_DIR": str(tmp_path),
        "OFFLINE_MODE": "true",
        "ANONYMIZED_TELEMETRY": "false",
        "RAG_EMBEDDING_ENGINE": "openai",
        "WEBUI_AUTH": "false",
        "OPENAI_API_BASE_URL": model,
        "OPENAI_API_KEY": "none",
        "TOOL_SERVER_CONNECTIONS": json.dumps([connection]),
    }
    command = [f"{os.environ['OPEN_WEBUI']}/bin/open-webui", "serve", "--host=127.0.0.1"]
    with subprocess.Popen([*command, f"--port={PORT}"], env=env, cwd=tmp_path) as process:

        def listens():
            assert process.poll() is None
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", PORT)) == 0

        try:
            eventually(listens, 600)
            yield f"http://127.0.0.1:{PORT}"
        finally:
            process.kill()


def say(page, prompt, reply):
    page.locator("#chat-input").fill(prompt)
    page.locator("#send-message-button").click()
    expect(page.locator(".chat-assistant").last).to_contain_text(reply)
    expect(page.get_by_role("button", name="Regenerate").last).to_be_visible()


@pytest.mark.timeout(900)
def test_chats_keep_their_own_variables_show_a_plot_and_give_a_download(open_webui, tmp_path):
    expect.set_options(timeout=90_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=need_program("chromium"))
        context = browser.new_context(viewport={"width": 960, "height": 800})
        context.set_default_timeout(90_000)
        first, second = context.new_page(), context.new_page()
        new_chat = f"{open_webui}/?models=scripted&tools=server:mcp:kernelpool"
        try:
            first.goto(new_chat)
            first.get_by_role("button", name="Okay, Let's Go!").click()
            say(first, "Set the budget to 100.", "The budget is 100.")
            second.goto(new_chat)
            say(second, "What is the budget?", "I have none noted.")
            say(second, "Set the budget to 7.", "The budget is 7.")
            say(first, "What is the budget?", "I have 100 noted.")

            say(first, "Plot it by quarter, and give me the table.", "spend.csv")
            plot = first.locator(".chat-assistant img[src*='/files/']").last
            expect(plot).to_be_visible()
            first.wait_for_function("image => image.naturalWidth > 300", arg=plot.element_handle())
            first.screenshot(path=os.environ.get("SCREENSHOT", tmp_path / "chat.png"))
            with first.expect_download() as download:
                first.get_by_role("link", name="spend.csv").click()
            assert download.value.suggested_filename == "spend.csv"
            rows = Path(download.value.path()).read_text().split()
            assert rows == ["quarter,spend", "Q1,10", "Q2,20", "Q3,30", "Q4,40"]
        finally:
            for number, page in enumerate((first, second)):
                page.screenshot(path=tmp_path / f"last{number}.png")
