"""LangChain and LangGraph: a tool, with one session for each thread id.

pip install langchain langchain-openai
OPENAI_API_KEY=... python langchain_agent.py
"""

import base64

from langchain.agents import create_agent
from langchain.tools import tool
from langchain_core.runnables import RunnableConfig
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver

from kernelpool import Pool

MODEL = "gpt-5.6-luna"


def python_tool(pool: Pool):
    @tool(description=pool.describe())
    def run_python(code: str, config: RunnableConfig) -> list[dict]:
        result = pool.lease(str(config["configurable"]["thread_id"])).run(code)
        return [{"type": "text", "text": result.to_text()}] + [
            {
                "type": "image",
                "mime_type": plot.mime,
                "base64": base64.b64encode(plot.data).decode(),
            }
            for plot in result.images
            if plot.mime != "image/svg+xml"  # which models do not take
        ]

    return run_python


if __name__ == "__main__":
    with Pool() as pool:
        # The Responses API takes images in a tool's result; Chat Completions does not.
        # The calls of one reply would race on threads, and a cell may need the one before it.
        in_order = {"parallel_tool_calls": False}
        model = ChatOpenAI(model=MODEL, use_responses_api=True, model_kwargs=in_order)
        agent = create_agent(model, [python_tool(pool)], checkpointer=InMemorySaver())
        for thread, question in [
            ("ada", "Put the first ten squares in a list, and plot them."),
            ("ada", "What is their sum?"),
            ("ben", "Is there a list of squares in your kernel?"),
        ]:
            state = agent.invoke({"messages": question}, {"configurable": {"thread_id": thread}})
            print(state["messages"][-1].text)
