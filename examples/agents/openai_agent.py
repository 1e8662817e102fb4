"""The OpenAI Agents SDK: a function tool, with the session as the run's context.

pip install openai-agents
OPENAI_API_KEY=... python openai_agent.py
"""

import asyncio
import base64

from agents import Agent, RunContextWrapper, Runner, ToolOutputImage, ToolOutputText, function_tool

from kernelpool import AsyncPool, AsyncSession

MODEL = "gpt-5.6-luna"


async def run_python(run: RunContextWrapper[AsyncSession], code: str):
    result = await run.context.run(code)
    return [ToolOutputText(text=result.to_text())] + [
        ToolOutputImage(image_url=f"data:{plot.mime};base64,{base64.b64encode(plot.data).decode()}")
        for plot in result.images
        if plot.mime != "image/svg+xml"  # which models do not take
    ]


async def main() -> None:
    async with AsyncPool() as pool:
        tool = function_tool(run_python, description_override=await pool.describe())
        agent = Agent(name="Analyst", model=MODEL, tools=[tool])
        history = []
        for question in [
            "Put the first ten squares in a list, and plot them.",
            "What is their sum?",
        ]:
            history.append({"role": "user", "content": question})
            run = await Runner.run(agent, history, context=await pool.lease("chat-42"))
            history = run.to_input_list()
            print(run.final_output)


if __name__ == "__main__":
    asyncio.run(main())
