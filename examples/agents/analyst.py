"""An agent queries SQLite through a host tool, runs out of memory, and recovers.

python analyst.py                  # a scripted model; needs no key
python analyst.py --memory 1g      # enough memory, so the script takes its other branch
python analyst.py --model NAME     # a real model; needs `pip install openai` and OPENAI_API_KEY

It writes revenue.png and analysis.ipynb in the current folder. The shop's data is made up.
"""

import argparse
import contextlib
import functools
import json
import sqlite3
import tempfile
import textwrap
import time
from pathlib import Path

import nbformat
from plain_loop import converse, openai_model
from scripted_analyst import scripted_model

from kernelpool import Limits, Pool

MOST_ROWS = 50_000
MOST_BYTES = 16 * 2**20

SHOP = """
CREATE TABLE orders(id INTEGER PRIMARY KEY, day TEXT, region TEXT, product TEXT, total REAL);
WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 500000),
made(i, day, region) AS (SELECT i, (i - 1) * 365 / 500000, i % 3 FROM n)
INSERT INTO orders SELECT
    i,
    date('2025-01-01', day || ' days'),
    CASE region WHEN 0 THEN 'north' WHEN 1 THEN 'south' ELSE 'west' END,
    'product ' || (i % 97),
    round(i * 7919 % 1000 / 100.0 + CASE region
        WHEN 0 THEN 10 + day / 20.0 WHEN 1 THEN 24 - abs(day - 200) / 14.0 ELSE 12 END, 2)
FROM made;
"""


def query(database: Path, sql: str) -> list[dict]:
    """Run one SELECT on the shop's SQLite database, and return up to 50,000 rows as dicts.

    The table is orders(id, day, region, product, total).
    """
    # The model writes the SQL, and ATTACH would reach the host's other files. Nothing outside
    # can stop a thread or cap its memory, so the query has limits of its own.
    reads = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION)
    deadline = time.monotonic() + 30
    with contextlib.closing(sqlite3.connect(database)) as db:
        db.execute(f"PRAGMA hard_heap_limit = {16 * MOST_BYTES}")  # for this whole process
        db.set_authorizer(lambda action, *_: 0 if action in reads else sqlite3.SQLITE_DENY)
        db.set_progress_handler(lambda: time.monotonic() > deadline, 100_000)
        db.row_factory = sqlite3.Row
        rows, size = [], 0
        for row in map(dict, db.execute(sql)):
            rows.append(row)
            size += len(str(row))
            if len(rows) > MOST_ROWS or size > MOST_BYTES:
                raise ValueError(f"That is over {MOST_ROWS:,} rows or 16 MiB. Ask for a page.")
    return rows


def narrated(model):
    """Prints what the model is told, and the code that it writes."""

    def narrate(items: list[dict]) -> list[dict]:
        if items[-1].get("type") == "function_call_output":
            print(textwrap.indent(items[-1]["output"][0]["text"], "  < "), end="\n\n")
        reply = model(items)
        for item in reply:
            if item["type"] == "function_call":
                print(textwrap.indent(json.loads(item["arguments"])["code"], "  > "))
        return reply

    return narrate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", help="an OpenAI model's name; without it, a script plays one")
    parser.add_argument("--memory", default="256m", help="the sandbox's limit (default: 256m)")
    options = parser.parse_args()
    print(f"Model: {options.model or 'scripted. No language model is called.'}\n")

    limits = Limits(memory=options.memory)
    with tempfile.TemporaryDirectory() as folder, Pool(warm=1, limits=limits, timeout=120) as pool:
        database = Path(folder, "shop.db")  # on the host; the sandbox never sees it
        with contextlib.closing(sqlite3.connect(database)) as db:
            db.executescript(SHOP)

        model = openai_model(options.model, pool.describe()) if options.model else scripted_model
        with pool.lease(tools={"query": functools.partial(query, database)}) as session:
            task = (
                "Which region earned most? Plot each region's revenue by month, and save the chart "
                f"as revenue.png. Your code can call:\n{session.run('tools').value}"
            )
            print(converse(narrated(model), session, [{"role": "user", "content": task}]))
            nbformat.write(session.notebook(), "analysis.ipynb")
            session.files.download("revenue.png")
    print("\nWrote revenue.png and analysis.ipynb.")


if __name__ == "__main__":
    main()
