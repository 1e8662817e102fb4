"""Takes a cell's code out of the Markdown fences that models put around it."""

from __future__ import annotations

import ast
import re

_FENCE = re.compile(r"[ \t]*(?:`{3,9}|~{3,9})[ \t]?\{?([\w+-]{0,20})[^`]*")
_PYTHON = re.compile(r"(i?py(thon)?3?|pycon|tool_code)?", re.IGNORECASE)
_SHELLS = ("bash", "sh", "shell")
# Comments and whole strings, and as the one group a triple quote that is not closed.
_TOKENS = re.compile(
    r"""#.*|"{3}(?:\\.|[^\\])*?"{3}|'{3}(?:\\.|[^\\])*?'{3}|("{3}|'{3})"""
    r"""|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
)


def without_fences(lines: list[str]) -> list[str]:
    """An input transformer. It changes only a cell that could not have run as it is."""
    text = "".join(lines)
    if ("```" not in text and "~~~" not in text) or text.lstrip().startswith("%%"):
        return lines
    code: list[str] = []
    outside: list[str] = []
    inside, quote, languages = False, "", []
    for line in lines:
        if quote or not (fence := _FENCE.fullmatch(line)):
            quote = _open_quote(quote + line)
            (code if inside else outside).append(line)
        elif inside:
            inside = False
        else:
            inside = True
            languages.append(fence[1].lower())
            code += outside if _is_code(outside, bare_fence=not fence[1]) else []
            outside = []
    code += outside if _is_code(outside, bare_fence=False) else []
    if len(languages) == 1 and languages[0] in _SHELLS:
        return ["%%bash\n", *code]
    return code if languages and all(map(_PYTHON.fullmatch, languages)) else lines


def _open_quote(line: str) -> str:
    """Code that writes a report has fences of its own, between triple quotes."""
    return next(filter(None, _TOKENS.findall(line)), "")


def _is_code(lines: list[str], bare_fence: bool) -> bool:
    """Whether text outside the fences is more than a sentence about the code."""
    text = "".join(lines)
    if re.search(r"^(?:[%!]\w|import \w|from \S+ import |[\w.]+ ?= )", text, re.MULTILINE):
        return True
    try:
        statements = ast.parse(text).body
    except (SyntaxError, ValueError):
        return False
    return bool(statements) and (bare_fence or "(" in text)
