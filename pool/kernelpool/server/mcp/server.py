"""The tools as an MCP server, for either transport."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any

from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext

from ...errors import KernelPoolError
from ...groups import Group
from ...pool import LocalPool
from ...pool.tool_description import describe
from ...relay import OutputSink
from ...session import LocalSession
from ...tasks import Tasks, settled
from ...text import encodable
from ..parsing import parse
from .chats import MakeLink, links_text
from .progress import Progress
from .tools import TOOLS, LinkFile, RunPython, RunShell, reply

Context = ServerRequestContext[Any, Any]
Conversation = Callable[[], Awaitable[LocalSession]]

REQUEST_CANCELLED = -32800
DESCRIBE_SECONDS = 10.0  # clients give up on a server whose tools take 30 to 60 s to list


def new_server(
    pool: LocalPool,
    conversation_of: Callable[[Context, float | None], Conversation],
    group: Group | None = None,
    links_of: Callable[[Context], MakeLink] | None = None,
) -> Server[Any]:
    """`conversation_of` also gets the timeout that the call asks for, which it may refuse. It is
    called in the call's own task, which it may cancel."""
    tools = TOOLS | {"link_file": LinkFile} if links_of else TOOLS
    tasks = Tasks()
    describing: asyncio.Task[str] | None = None

    async def description() -> str:
        nonlocal describing
        if not describing or describing.done():
            describing = tasks.spawn(pool.describe(group=group), awaited=True)
        task = describing
        if await settled(task, DESCRIBE_SECONDS) and not (task.cancelled() or task.exception()):
            return task.result()
        # The image is still being built, or the engine is down, which a call will explain.
        return describe(pool.settings, {})

    async def list_tools(*_: object) -> types.ListToolsResult:
        sandbox, reaches_out = await description(), bool(pool.settings.allow_hosts)
        return types.ListToolsResult(
            tools=[
                tool.declare(name, sandbox, reaches_out)
                if tool is RunPython
                else tool.declare(name, open_world=reaches_out and tool is RunShell)
                for name, tool in tools.items()
            ]
        )

    async def perform(
        context: Context, call: types.CallToolRequestParams, sink: OutputSink
    ) -> types.CallToolResult:
        try:
            tool = parse(tools[call.name], call.arguments or {})
            conversation = conversation_of(context, getattr(tool, "timeout", None))
            result = await tool.perform(session := await conversation(), sink)
            if (
                links_of
                and tool.to_link
                and isinstance(text := result.content[0], types.TextContent)
            ):
                text.text += f"\n{await links_text(session, tool.to_link, links_of(context))}"
            return result
        except (KernelPoolError, OSError, ValueError) as error:
            return reply(encodable(f"{type(error).__name__}: {error}"), failed=True)

    async def call_tool(
        context: Context, call: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if call.name not in tools:
            message = f"No tool is called {call.name!r:.60}. There are {', '.join(tools)}."
            raise MCPError(types.INVALID_PARAMS, message)
        # The SDK cancels at every await, and the core expects to be cancelled once.
        progress = Progress(context.session)
        task = tasks.spawn(perform(context, call, progress.on_output))
        try:
            await progress.report_until(task)
            if task.cancelled():
                raise MCPError(REQUEST_CANCELLED, "Request cancelled")
            return task.result()
        finally:
            task.cancel()

    return Server(
        "kernelpool",
        version=version("kernelpool"),
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        get_tool_input_schema=lambda _: None,  # or each call would list the tools first
    )
