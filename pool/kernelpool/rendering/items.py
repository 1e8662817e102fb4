"""The text of one displayed item."""

from __future__ import annotations

import re
from typing import Any

from ..charts import chart_of, describe
from ..text import one_line, shorten
from .markup import text_of_html

IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "image/svg+xml")

# Such a repr says nothing of the value: it only stands in for a richer form.
_PLACEHOLDER = re.compile(r"|<IPython\..*|<[\w.<>]{1,300}(?: object)? at 0x[0-9a-f]+>", re.DOTALL)


def text_of(output: dict[str, Any], most_html: int) -> str | None:
    if output["output_type"] == "error":
        if output["ename"] in ("KeyboardInterrupt", "CancelledError"):  # where it was stopped
            return shorten("\n".join(line.rstrip() for line in output["traceback"]), 1000)
        return shorten(f"{output['ename']}: {output['evalue'].strip()}", 1000)
    if not (data := output["data"]):
        return None
    if mime := next((mime for mime in IMAGE_TYPES if mime in data), None):
        return f"[{mime}: {one_line(data.get('text/plain', 'an image'), 80)}]"
    if (chart := chart_of(data)) and chart.kind != "matplotlib":
        return describe(chart)
    text: str = data.get("text/plain", "")
    if not _PLACEHOLDER.fullmatch(text):
        return text
    for mime in ("text/markdown", "text/latex", "application/json"):
        if mime in data:
            return str(data[mime])
    if "text/html" in data:
        return text_of_html(data["text/html"], most_html) or None
    others = [mime for mime in data if mime != "text/plain"]
    return f"[{one_line(others[0], 80)}]" if others else text
