"""Commands and further kernels."""

from __future__ import annotations

from collections.abc import Iterator

from kernelpool import Pool, Result

from .timing import Row, interleaved, median, milliseconds


def _ok(result: Result) -> None:
    assert result.ok, result.to_text()


def commands(scale: float) -> Iterator[Row]:
    with Pool(backend="docker", warm=1) as pool, pool.lease() as session:
        pool.wait()
        for language in ("python", "bash"):
            starts = []
            for _ in range(max(int(5 * scale), 1)):
                starts.append(milliseconds(session.context, language))
                session.contexts()[-1].close()
            yield Row(f"start of a further {language} kernel", median(starts), "ms")
        context = session.context()
        runners = {
            "main": lambda code: _ok(session.run(code)),
            "context": lambda code: _ok(context.run(code)),
            "bash": lambda code: _ok(session.run(code, language="bash")),
            "exec": lambda code: _ok(session.exec(code)),
            "!": lambda code: _ok(session.run(f"!{code}")),
        }
        times = interleaved(runners, lambda number: f"x={number}", max(int(200 * scale), 5))
    main, escape = ("the main kernel", median(times["main"])), ("`!` in a cell", median(times["!"]))
    yield Row("a small cell in a Python context", median(times["context"]), "ms", *main)
    yield Row("a small cell in Bash", median(times["bash"]), "ms", *main)
    yield Row("a small command", median(times["exec"]), "ms", *escape)
