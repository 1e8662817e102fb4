"""A scripted model behind OpenAI's chat API. For a known prompt it runs a cell, and then repeats
what the tool said."""

import json
from http.server import BaseHTTPRequestHandler

CELLS = {
    "Set the budget to 100.": "budget = 100; print(f'The budget is {budget}.')",
    "Set the budget to 7.": "budget = 7; print(f'The budget is {budget}.')",
    "What is the budget?": "print(f'''I have {globals().get('budget', 'none')} noted.''')",
    "Plot it by quarter, and give me the table.": """
import pandas as pd
table = pd.DataFrame({'quarter': ['Q1', 'Q2', 'Q3', 'Q4'], 'share': [1, 2, 3, 4]})
table['spend'] = table.pop('share') * budget // 10
table.to_csv('spend.csv', index=False)
table.plot.bar(x='quarter', rot=0, figsize=(5, 2.2));
""",
}


def text_of(message):
    content = message["content"] or ""
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def answer(request):
    for message in reversed(request["messages"]):
        text = text_of(message)
        if message["role"] == "tool":
            shown = [line for line in text.splitlines() if not line.startswith("[")]
            return {"content": "\n".join(shown)}, "stop"
        if text in CELLS:
            names = (tool["function"]["name"] for tool in request["tools"])
            function = {
                "name": next(name for name in names if name.endswith("run_python")),
                "arguments": json.dumps({"code": CELLS[text]}),
            }
            id = f"call_{len(request['messages'])}"
            call = {"index": 0, "id": id, "type": "function", "function": function}
            return {"tool_calls": [call]}, "tool_calls"
    raise AssertionError(request["messages"])


class Model(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply("application/json", json.dumps({"data": [{"id": "scripted"}]}))

    def do_POST(self):
        delta, reason = answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        choices = [
            {"delta": {"role": "assistant", **delta}},
            {"delta": {}, "finish_reason": reason},
        ]
        events = [json.dumps({"choices": [{"index": 0, **choice}]}) for choice in choices]
        self.reply("text/event-stream", "".join(f"data: {e}\n\n" for e in [*events, "[DONE]"]))

    def reply(self, kind, body):
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(body.encode())
