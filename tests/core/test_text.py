"""The text for a model, from outputs that are given. tests/habits has the real libraries'."""

import re
import textwrap
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelpool import Result
from kernelpool.cli.terminal import Printer
from kernelpool.kernel_image.guest.fences import without_fences
from kernelpool.server.results import render


def out(text):
    return {"output_type": "stream", "name": "stdout", "text": text}


def err(text):
    return out(text) | {"name": "stderr"}


def shown(data):
    return {"output_type": "display_data", "data": data, "metadata": {}}


def html(page):
    return shown({"text/plain": "<IPython.core.display.HTML object>", "text/html": page})


def text_of(*outputs, size=8000):
    return Result(status="ok", exit_code=0, outputs=list(outputs)).to_text(size)


@pytest.mark.parametrize(
    ("outputs", "text"),
    [
        ([out("a=1 "), err("\r10%"), out("b=2\n"), err("\r100%\n")], "a=1 b=2\n100%"),
        ([err("failed: "), out("\r50%\r99%\n"), err("disk\n")], "failed: disk\n99%"),
        ([out("one\r\ntwo\r"), out("\nthree\r")], "one\ntwo\nthree"),
        ([out("wait |\b/\b-\bdone\n")], "wait done"),
        ([out("at 10\x1b[2D20\x1b[2D30")], "at 30"),
        ([out("kept\nbusy\r\x1b[K")], "kept"),
        ([out("old\x1b[2K\x1b[1Gnew")], "new"),
        ([out("top\n" + "a: 1\nb: 1\n\x1b[2A" * 50 + "a: 2\nb: 2\nend")], "top\na: 2\nb: 2\nend"),
        ([out("top\nx\ny\n\x1b[2F\x1b[Jz\n")], "top\nz"),
        ([out("top\n" + "".join(f"\x1b[H\x1b[2Jstep\n{n}\n" for n in range(9)))], "top\nstep\n8"),
        ([out("sum 5\n"), err("\x1b[5A\x1b[Jbar")], "sum 5\nbar"),
        ([out("a\n\nb"), shown({"text/plain": "7"}), out("\rc")], "a\n\nb\n7\nc"),
    ],
)
def test_each_stream_is_redrawn_by_itself(outputs, text):
    assert text_of(*outputs) == text


def test_command_line_draws_a_nested_bar_in_one_line_and_html_as_text(capsys):
    printer = Printer()
    for output in (err("\n\r1/2\x1b[A\n\r2/2\x1b[A"), html("<style>p {}</style>"), html("<p>a")):
        printer(output)
    assert tuple(capsys.readouterr()) == ("a\n", "\r1/2\r2/2")


def test_log_that_is_too_long_gives_way_to_the_results():
    log = err("".join(f"INFO fetched page {n}\n" for n in range(2000)))
    text = text_of(log, out("total 1234\n"), log, size=2000)
    assert len(text) <= 2000
    for part in ("page 0\n", "total 1234", "page 1999", "lines of stderr and status cut"):
        assert part in text


def test_finished_status_lines_give_way_to_the_results():
    steps = out("".join(f"\rstep {n}: 1/2\rstep {n}: 2/2\n" for n in range(900)))
    assert "best 0.9" in text_of(steps, out("best 0.9\n"), steps, size=2000)


def test_long_items_give_way_to_short_ones():
    long = shown({"text/plain": "x" * 50_000})
    text = text_of(long, out("mode 3\n"), long)
    assert "mode 3" in text
    assert 7900 < len(text) <= 8000


def test_warnings_are_folded_and_different_ones_are_not():
    slow = "/usr/lib/site-packages/fit.py:9: FitWarning: no end\nTry more.\n  warn(it)\n"
    nulls = [f"<cell>:2: UserWarning: {name} has nulls\n" for name in "abcdefghijklm"]
    assert text_of(*[err(slow), out(".")] * 40, err("".join(nulls))) == (
        "fit.py:9: FitWarning: no end\nTry more.\n  warn(it)\n[and 39 more like this]\n"
        f"{'.' * 40}\n{''.join(nulls).strip()}"
    )


def test_numbered_warnings_are_folded_only_when_they_are_many_and_on_stderr():
    lines = [f"WARNING:root:row {n} skipped\n" for n in range(300)]
    assert text_of(err("".join(lines[:10]))) == "".join(lines[:10]).strip()
    assert text_of(out("".join(lines[:50]))) == "".join(lines[:50]).strip()
    assert text_of(err("".join(lines))) == (
        f"{''.join(lines[:3])}[and 296 more like this]\n{lines[-1].strip()}"
    )
    assert (
        text_of(out("[Warning] no gain\n" * 500)) == "[Warning] no gain\n[and 499 more like this]"
    )


@pytest.mark.parametrize(
    ("page", "text"),
    [
        ("<h1>Q3</h1><p>up\n <b>4%</b> &amp; 1 &lt; 2<br>next</p>", "Q3\nup 4% & 1 < 2\nnext"),
        ("<table><tr><th>a<br></table><ul><li>x<li>y</ul>", "a\n- x\n- y"),
        (
            '<tr><th colspan="2">a</th><th>b</th></tr><tr><td>1</td>\n<td></td><td>3</td>',
            "a | | b\n1 | | 3",
        ),
        ("<STYLE>p {}</STYLE><!-- <p>no</p> -->yes<script>if (a<b) '</p>'", "yes"),
        ("<pre>a  b\n  c</pre>", "a  b\n  c"),
        ("<div id=c></div><script src='x.js'></script>", "[HTML that a script draws]"),
        ("<video controls><source src='data:AAAA'>Unsupported.</video>", "[video]"),
        ("<img src='data:image/png;base64,AAAA'/> &#" + "1" * 5000, "[image] " + "1" * 5000),
    ],
    ids=range(8),
)
def test_html_becomes_its_text(page, text):
    assert text_of(html(page)) == text


@pytest.mark.parametrize(
    "unit", ["<a ", "<td ", "<!--", "<svg/>", " ", "&", "a\b", "\x1b[A\n", "w:1: ", "[0:0"]
)
def test_crafted_text_is_read_in_linear_time(unit):
    """Work that is quadratic in this would outlast the test's timeout."""
    flood = unit * (2**18 // len(unit))
    assert len(text_of(html(flood), err("\r" + flood), shown({"text/plain": flood}))) <= 8000


@pytest.mark.parametrize("unit", ["<td>7</td>", "<svg/>", "<pre>7</pre>", "<!---->"])
@pytest.mark.parametrize("items", [1, 64])
def test_only_a_megabyte_of_markup_is_read_and_a_small_item_still_is(unit, items):
    flood = html(unit * (2**24 // items // len(unit)))
    text = text_of(*[flood] * items, html("<b>total</b>"), size=2**30)
    cuts = re.findall(r"\[… ([\d,]+) characters of HTML cut …\]", text)
    assert sum(int(cut.replace(",", "")) for cut in cuts) > 2**24 - 2**20 - 1000
    assert text.endswith("…]\ntotal")


def test_table_that_is_too_long_to_read_keeps_its_last_rows():
    rows = f"<tr><td class='{'c' * 200}'>row</td><td>1</td></tr>" * 10_000
    text = text_of(html(f"<table>{rows}<tr><td>total</td><td>10000</td></tr></table>"), size=2**20)
    assert "of HTML cut …]\nrow | 1\n" in text
    assert text.endswith("row | 1\ntotal | 10000")


def test_text_after_megabytes_of_script_is_read():
    assert text_of(html(f"<script>{'x' * 2**22}</script><p>Sales")) == "Sales"


def test_short_log_of_bad_rows_is_shown_whole():
    log = "\n".join(f"WARNING:root:row {n} has no price" for n in range(30))
    assert text_of(err(log)) == log


async def test_server_renders_a_large_result_off_its_loop_and_a_small_one_on_it():
    async def thread_for(*outputs):
        result = Result(status="ok", exit_code=0, outputs=list(outputs))
        return await render(lambda _: threading.current_thread(), result)

    assert await thread_for(out("1\n"), shown({"text/plain": "2"})) is threading.current_thread()
    for outputs in ([err("\r" * 10**5)], [html("<p>" * 10**5)], [out("1"), err("2")] * 100):
        assert await thread_for(*outputs) is not threading.current_thread()


keys = "data layout title text type mode name mark encoding x field layer spec datasets xaxis"
specs = st.recursive(
    st.none() | st.integers() | st.sampled_from(["", "\x1b[31m", "long " * 400]),
    lambda part: st.lists(part) | st.dictionaries(st.sampled_from(keys.split()), part),
)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(["plotly.v1", "vegalite.v5", "vega.v5"]), specs)
def test_chart_of_any_shape_is_one_short_line(kind, spec):
    text = text_of(shown({f"application/vnd.{kind}+json": spec}))
    assert len(text) < 700
    assert text.isprintable()


REPORT = 'text = """\n```sql\nselect 1\n```\n"""\n'


@pytest.mark.parametrize(
    ("cell", "code"),
    [
        ("```py\nx = 1\n```", "x = 1\n"),
        ("```\nx = 1\n", "x = 1\n"),
        ("~~~ Python3\r\nx = 1\n~~~\n", "x = 1\n"),
        ("x = 1\n```\n", "x = 1\n"),
        ("Let's add:\n```python\nx = 1\n```\nThen\n```python\nx\n```\nIt's one.", "x = 1\nx\n"),
        ("```python\nx = 1\n```\nprint(x)\n", "x = 1\nprint(x)\n"),
        ("```bash\nls\n```", "%%bash\nls\n"),
        (f"```python\n{REPORT}```\n", REPORT),
        (REPORT, None),
        ("if True:\n" + textwrap.indent(REPORT.replace("sql", "python"), "    "), None),
        ("%%writefile a.md\n```python\nx\n```\n", None),
        ("```json\n{}\n```", None),
    ],
)
def test_fences_are_taken_off_code_and_nothing_else(cell, code):
    assert "".join(without_fences(cell.splitlines(keepends=True))) == (code or cell)
