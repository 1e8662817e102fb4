"""The official MCP client, on a test's service."""

import contextlib

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from .server import TOKEN


@contextlib.asynccontextmanager
async def connect(server, token=TOKEN, query="", headers=(), **options):
    headers = {"Authorization": f"Bearer {token}", **dict(headers)}
    async with httpx2.AsyncClient(headers=headers, timeout=120, trust_env=False) as http:
        transport = streamable_http_client(f"{server.url}/mcp{query}", http_client=http)
        async with Client(transport, **options) as client:
            yield client


async def call(client, tool, failed=False, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error == failed, result.content
    return result.content[0].text
