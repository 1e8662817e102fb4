"""No framework: the tool's JSON schema, and the loop around it.

pip install openai
OPENAI_API_KEY=... python plain_loop.py
"""

import base64
import json

from kernelpool import Pool, Session

MODEL = "gpt-5.6-luna"

SCHEMA = {
    "type": "object",
    "properties": {"code": {"type": "string", "description": "The Python code to run."}},
    "required": ["code"],
    "additionalProperties": False,
}


def openai_model(name: str, description: str):
    """A model here is a function from the conversation so far to its next items."""
    from openai import OpenAI

    client = OpenAI()
    tool = {"type": "function", "name": "run_python", "description": description}
    tool |= {"parameters": SCHEMA, "strict": True}

    def model(items: list[dict]) -> list[dict]:
        response = client.responses.create(model=name, input=items, tools=[tool])
        return [item.model_dump(exclude_none=True) for item in response.output]

    return model


def run_python(session: Session, code: str) -> list[dict]:
    result = session.run(code)
    parts = [{"type": "input_text", "text": result.to_text()}]
    for plot in result.images:
        if plot.mime != "image/svg+xml":  # which models do not take
            url = f"data:{plot.mime};base64,{base64.b64encode(plot.data).decode()}"
            parts.append({"type": "input_image", "image_url": url})
    return parts


def converse(model, session: Session, items: list[dict], most_turns: int = 20) -> str:
    """Run the model's code until it answers in words. `items` grows into the whole conversation."""
    for _ in range(most_turns):
        items += (reply := model(items))
        calls = [item for item in reply if item["type"] == "function_call"]
        if not calls:
            said = [part for item in reply if item["type"] == "message" for part in item["content"]]
            return "".join(part.get("text") or part.get("refusal", "") for part in said)
        for call in calls:
            output = run_python(session, json.loads(call["arguments"])["code"])
            items += [
                {"type": "function_call_output", "call_id": call["call_id"], "output": output}
            ]
    raise RuntimeError(f"The model gave no answer in {most_turns} turns.")


if __name__ == "__main__":
    with Pool() as pool:
        model, items = openai_model(MODEL, pool.describe()), []
        for question in [
            "Put the first ten squares in a list, and plot them.",
            "What is their sum?",
        ]:
            items.append({"role": "user", "content": question})
            print(converse(model, pool.lease("chat-42"), items))
