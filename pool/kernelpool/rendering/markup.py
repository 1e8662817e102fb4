"""The text of HTML, in linear time. `html.parser` is quadratic on crafted input in old Pythons."""

from __future__ import annotations

import html
import re

from ..text import count

_ATTRIBUTES = r"(?:[\s/][^<>]*)?>"
# Elements whose content is not text to read, and what stands for each.
_OPAQUE = {
    **dict.fromkeys(("script", "style", "title", "template", "noscript", "button", "select"), ""),
    "svg": "[SVG image]",
    "video": "[video]",
    "audio": "[audio]",
    "iframe": "[embedded page]",
}
_SPECIAL = re.compile(rf"<!--|<({'|'.join(_OPAQUE)}|pre){_ATTRIBUTES}", re.IGNORECASE | re.ASCII)
_BLOCKS = "p|div|h[1-6]|ul|ol|dl|dt|dd|table|caption|tr|br|hr|section|details|summary|blockquote"
_TAG = re.compile(r"</?[A-Za-z!?][^<>]*>")
_REPLACEMENTS = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in (
        (r"\s+|&nbsp;", " "),
        (rf"</t[dh]> ?<t[dh]{_ATTRIBUTES}", " | "),
        (rf"<li{_ATTRIBUTES}", "\n- "),
        (rf"<img{_ATTRIBUTES}", "[image]"),
        (rf"</?(?:{_BLOCKS}){_ATTRIBUTES}", "\n"),
        (_TAG.pattern, ""),
        (r" {2,}", " "),
        (r" ?\n[\n ]*", "\n"),
    )
]
_SPAN = re.compile(r'<t[dh] [^<>]{0,300}?colspan="(\d{1,2})"[^<>]{0,200}>([^<]*)')
_CUT_TAG = re.compile(r"<[^<>]*\Z")
_ELEMENT_COST = 20  # in characters, of each element that _SPECIAL finds
_LONG_NUMBER = re.compile(r"&#(?=\d{9})")  # int() refuses thousands of digits


def text_of_html(page: str, most: int) -> str:
    """It reads `most` characters of markup. Scripts and styles cost little, and do not count."""
    if '<div class="animation">' in page:  # matplotlib's player, whose only text is its controls
        return "[animation]"
    pieces, at, has_script, end_size = [], 0, False, most // 16
    while most > 0 and (found := _SPECIAL.search(page, at, at + most)):
        name = (found[1] or "").lower()
        closing = re.compile(rf"</{name}\s*>" if name else "-->", re.IGNORECASE)
        end = found if found[0].endswith("/>") else closing.search(page, found.end())
        pieces.append(_flow(page[at : found.start()]))
        most -= found.end() - at + _ELEMENT_COST
        at = end.end() if end else len(page)
        if name == "pre":
            at = min(at, found.end() + max(most, 0))
            most -= at - found.end()
            pieces.append(f"\n{_TAG.sub('', page[found.end() : at])}\n")
        else:
            pieces.append(_OPAQUE.get(name, ""))
        has_script |= name == "script"
    rest = page[at : at + max(most, 0)]
    last_rows = ""  # a table's totals are there
    if (at := at + len(rest)) < len(page):
        if (start := page.find("<tr", max(at, len(page) - end_size))) >= 0:
            last_rows = page[start:]
        unread = count(len(page) - at - len(last_rows), "character")
        rest = f"{_CUT_TAG.sub('', rest)}<br>[… {unread} of HTML cut …]"
    pieces.append(_flow(rest))
    lines = html.unescape(_LONG_NUMBER.sub("", "".join(pieces))).split("\n")
    text = "\n".join(line.rstrip() for line in lines if line.strip())
    if last_rows:
        text += f"\n{text_of_html(last_rows, 2 * end_size)}"
    return text or ("[HTML that a script draws]" if has_script else "")


def _flow(markup: str) -> str:
    if "colspan" in markup:  # a heading over several columns must not shift those after it
        markup = _SPAN.sub(lambda cell: f"<td>{cell[2]}{' |' * min(int(cell[1]) - 1, 12)}", markup)
    for pattern, replacement in _REPLACEMENTS:
        markup = pattern.sub(replacement, markup)
    return markup
