"""Each recipe, through its framework's own loop and its own API client."""

import base64
import sys

import pytest

NEWER = pytest.mark.skipif(sys.version_info < (3, 11), reason="the framework needs Python 3.11")
PLOT = """
import matplotlib.pyplot as plt
squares = [n * n for n in range(1, 11)]
plt.plot(squares); plt.show()
"""
TWO_TURNS = [PLOT, lambda _: "Plotted.", "sum(squares)", lambda told: f"The sum is {told}."]


def is_png(url):
    kind, data = url.split(",")
    return kind == "data:image/png;base64" and base64.b64decode(data).startswith(b"\x89PNG")


def check_tool_and_plot(requests):
    [tool] = requests[0]["tools"]
    assert tool["name"] == "run_python"
    assert list(tool["parameters"]["properties"]) == tool["parameters"]["required"] == ["code"]
    assert "1 GiB of memory" in tool["description"]
    text, image = requests[1]["input"][-1]["output"]
    assert "image/png" in text["text"]
    assert image["type"] == "input_image" and is_png(image["image_url"])


@pytest.mark.parametrize(
    "recipe", ["openai_agent.py", pytest.param("pydantic_agent.py", marks=NEWER), "plain_loop.py"]
)
def test_state_lasts_between_turns_and_the_plot_reaches_the_model(run_recipe, recipe):
    lines, requests = run_recipe(recipe, steps=TWO_TURNS)
    assert lines == ["Plotted.", "The sum is 385."]
    check_tool_and_plot(requests)


@NEWER
def test_langchain_has_a_session_for_each_thread(run_recipe):
    steps = [*TWO_TURNS, "squares", lambda told: told.splitlines()[-1]]
    lines, requests = run_recipe("langchain_agent.py", steps=steps)
    assert lines == ["Plotted.", "The sum is 385.", "NameError: name 'squares' is not defined"]
    assert requests[0]["parallel_tool_calls"] is False
    check_tool_and_plot(requests)


def test_smolagents_runs_code_in_the_sandbox_and_tools_on_the_host(run_recipe):
    steps = [
        "import os, matplotlib.pyplot as plt\n"
        "plt.bar(items, [stock(item) for item in items]); plt.show(); print('uid', os.getuid())",
        "tools = ['hammer']; stock(item='cake')",
        "import ctypes; ctypes.string_at(0)",
        "final_answer(sum(map(stock, items)))\nfinal_answer('too late')",
    ]
    lines, requests = run_recipe("smolagents_agent.py", steps=steps)
    assert lines[-1] == "42"
    assert "1 GiB of memory" in str(requests[0]["messages"][0])
    told = [str(request["messages"][-1]) for request in requests[1:]]
    assert "uid 10001" in told[0]
    assert "KeyError" in told[1] and "cake" in told[1]
    assert "Crashed" in told[2]
    parts = [part for message in requests[-1]["messages"] for part in message["content"]]
    [image] = [part for part in parts if part["type"] == "image_url"]
    assert is_png(image["image_url"]["url"])
