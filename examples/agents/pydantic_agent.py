"""Pydantic AI: a tool, with the session as the run's dependency.

pip install "pydantic-ai-slim[openai]"
OPENAI_API_KEY=... python pydantic_agent.py
"""

import asyncio

from pydantic_ai import Agent, BinaryContent, RunContext, Tool

from kernelpool import AsyncPool, AsyncSession

MODEL = "openai:gpt-5.6-luna"


async def run_python(run: RunContext[AsyncSession], code: str):
    result = await run.deps.run(code)
    plots = [
        BinaryContent(plot.data, media_type=plot.mime)
        for plot in result.images
        if plot.mime != "image/svg+xml"  # which models do not take
    ]
    return [result.to_text(), *plots] if plots else result.to_text()


async def main() -> None:
    async with AsyncPool() as pool:
        tool = Tool(run_python, description=await pool.describe(), sequential=True)
        agent = Agent(MODEL, deps_type=AsyncSession, tools=[tool])
        history = []
        for question in [
            "Put the first ten squares in a list, and plot them.",
            "What is their sum?",
        ]:
            run = await agent.run(
                question, deps=await pool.lease("chat-42"), message_history=history
            )
            history = run.all_messages()
            print(run.output)


if __name__ == "__main__":
    asyncio.run(main())
