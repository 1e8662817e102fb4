"""A cell that fails is a result, not an exception. It says why, and the session goes on."""

from kernelpool import Limits, Pool

CELLS = [
    ("1 / 0", 30),
    ("while True: pass", 1),
    ("hoard = [b'x' * 10_000_000 for _ in range(100)]", 30),
    ("print(open('notes.txt').read())", 30),
]

with Pool(warm=1, preload=(), limits=Limits(memory="256m")) as pool, pool.lease() as session:
    session.files.write("notes.txt", "The files are still here.")
    for code, seconds in CELLS:
        result = session.run(code, timeout=seconds)
        print(f">>> {code}")
        print(f"[{result.status}: variables {result.state}, files {result.workspace}]")
        print(result.to_text(), end="\n\n")
