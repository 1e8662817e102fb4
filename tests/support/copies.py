"""Cells that a badly restored process would fail. They need only the standard library."""

IS_COPY = "import os; 'kernelpool-snapshot' in os.readlink('/proc/self/exe')"

DRAWS = """
import multiprocessing, random, secrets, ssl, tempfile, uuid
draws = [random.random(), ssl.RAND_bytes(16), tempfile.mktemp(), uuid.uuid4(), secrets.token_hex()]
draws.append(bytes(multiprocessing.current_process().authkey))
"""

#: Fills, checks and frees blocks of every allocator's sizes, and has glibc give its pages back.
CHURN = """
import ctypes, gc, random
def churn(seed):
    draw, live = random.Random(seed), {}
    for step in range(3000):
        size, key = int(2 ** draw.uniform(3, 19)), draw.randrange(200)
        assert live.get(key, b'').count(key) == len(live.get(key, b''))
        live[key] = bytes([key]) * size
        assert bytes(size).count(0) == size
        if step % 500 == 0:
            live.clear()
            ctypes.CDLL(None).malloc_trim(0)
    return seed
gc.unfreeze(); gc.collect(); churn(0)
"""

THREADS_AND_FORKS = """
import concurrent.futures, json, multiprocessing, subprocess, sys
with concurrent.futures.ThreadPoolExecutor(3) as threads:
    assert list(threads.map(churn, range(3))) == [0, 1, 2]
with multiprocessing.get_context('fork').Pool(2) as workers:
    assert workers.map(churn, range(2)) == [0, 1]
assert subprocess.check_output([sys.executable, '-c', 'print(6 * 7)']) == b'42\\n'
sys.setrecursionlimit(20_000)
depth = 15_000 if sys.version_info < (3, 12) else 1000  # later ones have a limit of their own
assert json.loads('[' * depth + ']' * depth)
"""
