"""MCP with `session_header`: a sandbox for each chat, and its files as links."""

import re

import pytest
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS

from support.mcp import call, connect
from support.server import OTHER_TOKEN, TOKEN, Server

ODD = "a b/[x](y) ?#%2F é.html"
HEADER = "X-Chat-Id"


@pytest.fixture(scope="module")
def chats(pool_options):
    with Server(session_header=HEADER, **pool_options) as server:
        yield server


@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_header_gives_each_chat_its_own_sandbox_over_many_connections(chats, mode):
    async def run(chat, code, token=TOKEN, failed=False):
        async with connect(chats, token, headers={HEADER: f"{mode}:{chat}"}, mode=mode) as client:
            assert (client.protocol_version in HANDSHAKE_PROTOCOL_VERSIONS) == (mode == "legacy")
            return await call(client, "run_python", failed, code=code)

    await run(1, "x = 'one'")
    assert "NameError" in await run(2, "x", failed=True)
    assert "NameError" in await run(1, "x", OTHER_TOKEN, failed=True)
    assert await run(1, "x") == "'one'"


@pytest.mark.parametrize("value", [None, "", "{{CHAT_ID}}", "user-7:", "user-7/new"])
async def test_call_without_a_chat_is_refused_but_tools_are_listed(chats, value):
    leases, headers = chats.stats().leases, {} if value is None else {HEADER: value}
    async with connect(chats, query="?session=shared", headers=headers) as client:
        assert "link_file" in [tool.name for tool in (await client.list_tools()).tools]
        assert HEADER in await call(client, "run_python", True, code="1")
    assert chats.stats().leases == leases


async def test_written_files_come_back_as_links(chats):
    async with connect(chats, headers={HEADER: "files"}) as client:
        code = f"import os; os.mkdir('a b'); open({ODD!r}, 'w').write('odd');"
        texts = [
            await call(client, "run_python", code=code),
            await call(client, "run_shell", command="printf shell > s.txt"),
            await call(client, "write_file", path="/workspace/w.txt", content="written"),
            await call(client, "link_file", path="s.txt"),
        ]
        assert "No such file" in await call(client, "link_file", True, path="nope")
        many = await call(client, "run_shell", command="touch $(seq 25)")
    assert "- [a b/\\[x\\](y) ?#%2F é.html](http" in texts[0]
    with chats.client() as browser:
        found = [browser.get(re.search(r"\]\((http[^)]+)\)$", text)[1]).text for text in texts]
    assert found == ["odd", "shell", "written", "shell"]
    assert many.count("](http") == 20 and "5 other files" in many
