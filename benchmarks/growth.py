"""Below the limits, ten times the size should cost no more than ten times the time and memory."""

from __future__ import annotations

import tempfile
import tracemalloc
from collections.abc import Callable, Iterator

from kernelpool import Limits, Pool, Session

from .contenders import checked
from .timing import Row, median, milliseconds


def _download_files(session: Session, count: int) -> None:
    checked(session)(f"!mkdir d\nfor n in range({count}): open(f'd/{{n}}', 'w').write('x' * 100)")
    with tempfile.TemporaryDirectory() as folder:
        session.files.download("d", folder)
    session.files.remove("d")


def _move_file(session: Session, size: int) -> None:
    session.files.write("f", bytes(size))
    assert len(session.files.read("f")) == size
    session.files.remove("f")


_WORK: dict[str, tuple[int, Callable[[Session, int], object]]] = {
    "bytes of code": (400_000, lambda s, n: checked(s)(f"len('{'x' * n}')")),
    "bytes printed": (1_000_000, lambda s, n: checked(s)(f"print('x' * {n})")),
    "bytes of HTML": (1_500_000, lambda s, n: checked(s)(f"display(HTML('x' * {n}))")),
    "outputs": (900, lambda s, n: checked(s)(f"for n in range({n}): display(n)")),
    "bytes of a file, there and back": (10_000_000, _move_file),
    "files made and downloaded": (900, _download_files),
}


def _peak(work: Callable[[Session, int], object], session: Session, size: int) -> float:
    tracemalloc.start()
    work(session, size)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def tenfold(scale: float) -> Iterator[Row]:
    with Pool(warm=0, preload=(), limits=Limits(output="10m")) as pool:
        session = pool.lease()
        checked(session)("from IPython.display import HTML")
        for name, (usual, work) in _WORK.items():
            sizes, rounds = (10 * usual, usual), range(max(int(5 * scale), 1))
            large, small = (median([milliseconds(work, session, n) for _ in rounds]) for n in sizes)
            yield Row(f"{10 * usual:,} {name}: time", large, "ms", "a tenth", small)
            large, small = (_peak(work, session, size) for size in sizes)
            yield Row(f"{10 * usual:,} {name}: host memory", large, "MB", "a tenth", small)
