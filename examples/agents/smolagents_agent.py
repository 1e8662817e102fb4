"""smolagents: an executor. The agent's code runs in the sandbox, and its tools on the host.

pip install "smolagents[openai]"
OPENAI_API_KEY=... python smolagents_agent.py
"""

import io
import json

from PIL import Image
from smolagents import CodeAgent, OpenAIModel, tool
from smolagents.local_python_executor import CodeOutput, PythonExecutor

from kernelpool import Pool

MODEL = "gpt-5.6-luna"

# smolagents tells the model to call tools by their bare names. Its code may have reused `tools`.
BARE_NAMES = "globals().update(vars(__import__('builtins').tools))"


class Finished(Exception):
    """Ends the cell at final_answer(), as smolagents' own executors do."""


class KernelExecutor(PythonExecutor):
    def __init__(self, pool: Pool, key: str):
        self.pool, self.key = pool, key
        self.tools, self.variables, self.answers, self.plots = {}, {}, [], []

    def send_variables(self, variables):
        self.variables = variables
        if variables:
            text = json.dumps(variables)
            self.pool.lease(self.key).run(f"import json; globals().update(json.loads({text!r}))")

    def send_tools(self, tools):
        def final_answer(*args, **kwargs):
            self.answers.append(tools["final_answer"](*args, **kwargs))
            raise Finished

        self.tools = tools | {"final_answer": final_answer}

    def __call__(self, code_action):
        self.answers = []
        session = self.pool.lease(self.key, tools=self.tools)
        result = session.run(f"{BARE_NAMES}\n{code_action}")
        if result.state == "lost":  # the model cannot make the task's own variables again
            self.send_variables(self.variables)
        self.plots = [plot.data for plot in result.images if plot.mime == "image/png"]
        if self.answers:
            return CodeOutput(self.answers[0], result.stdout, is_final_answer=True)
        if not result.ok:
            raise RuntimeError(result.to_text())
        return CodeOutput(None, result.to_text() + "\n", is_final_answer=False)

    def show_plots(self, step):
        """A step callback. The bytes are the sandbox's, so Pillow may try one decoder only."""
        plots, self.plots = self.plots, []
        for data in plots:
            image = Image.open(io.BytesIO(data), formats=["PNG"])
            step.observations_images = [*(step.observations_images or ()), image]


@tool
def stock(item: str) -> int:
    """How many of an item the shop has.

    Args:
        item: "tea" or "scones".
    """
    return {"tea": 12, "scones": 30}[item]


if __name__ == "__main__":
    with Pool() as pool:
        executor = KernelExecutor(pool, "chat-42")
        agent = CodeAgent(
            tools=[stock],
            model=OpenAIModel(MODEL),
            executor=executor,
            step_callbacks=[executor.show_plots],
            instructions=pool.describe(),
            additional_authorized_imports=["*"],  # the sandbox does the isolating
        )
        task = "Plot the stock of each item. How many are there in all?"
        print(agent.run(task, additional_args={"items": ["tea", "scones"]}))
