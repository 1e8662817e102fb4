"""A script that plays the model in analyst.py. It is not a language model.

Its cells were written beforehand. It picks the next one from the text of the last result, which is
all that a real model would see.
"""

import json
import re

COUNT = """\
print(tools.query("SELECT count(*) AS n FROM orders")[0]["n"], "orders")"""

ALL_AT_ONCE = """\
import pandas as pd
rows = []
for start in range(0, {orders}, 50_000):
    rows += tools.query(f"SELECT * FROM orders WHERE id > {{start}} ORDER BY id LIMIT 50000")
df = pd.DataFrame(rows)
revenue = df.groupby([df.day.str[:7], "region"]).total.sum().unstack()
print("summed", len(df), "orders")"""

IN_CHUNKS = """\
import pandas as pd
sums, seen = [], 0
for start in range(0, {orders}, {size}):
    sql = f"SELECT day, region, total FROM orders WHERE id > {{start}} ORDER BY id LIMIT {size}"
    chunk = pd.DataFrame(tools.query(sql))
    sums.append(chunk.groupby([chunk.day.str[:7], "region"]).total.sum())
    seen += len(chunk)
revenue = pd.concat(sums).groupby(level=[0, 1]).sum().unstack()
print("summed", seen, "orders")"""

CHART = """\
axes = (revenue / 1000).plot(marker="o", figsize=(8, 4.5), title="Revenue by month and region")
axes.set(xlabel="Month", ylabel="Revenue (thousands)", ylim=(0, None))
axes.figure.savefig("revenue.png", dpi=120, bbox_inches="tight")
print(f"best: {revenue.sum().idxmax()}, with {revenue.sum().max():,.0f}")"""


def scripted_model(items: list[dict]) -> list[dict]:
    told = [item["output"][0]["text"] for item in items if "output" in item]
    if not told:
        return _run(COUNT, items)
    last, counted = told[-1], re.match(r"(\d+) orders", told[0])
    if counted and len(told) == 1:
        return _run(ALL_AT_ONCE.format(orders=counted[1]), items)
    failures = sum("Out of memory" in text for text in told)
    if counted and "Out of memory" in last and failures <= 3:
        return _run(IN_CHUNKS.format(orders=counted[1], size=50_000 // 2**failures), items)
    if re.match(r"summed \d+ orders", last):
        return _run(CHART, items)
    if best := re.match(r"best: (.+), with ([\d,]+)", last):
        how = " The orders did not fit in memory, so I summed them in chunks." * bool(failures)
        return _say(f"The {best[1]} earned most: {best[2]}.{how}")
    return _say(f"My script has no step for this result:\n{last}")


def _run(code: str, items: list[dict]) -> list[dict]:
    call = {"type": "function_call", "name": "run_python", "call_id": f"call-{len(items)}"}
    return [call | {"arguments": json.dumps({"code": code})}]


def _say(text: str) -> list[dict]:
    content = [{"type": "output_text", "text": text}]
    return [{"type": "message", "role": "assistant", "content": content}]
