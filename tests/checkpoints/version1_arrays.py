"""The cell that version1_arrays.checkpoint holds, and what must be true of it for ever.

That file was written once, under Python 3.11 with pandas 3.1, pyarrow 27 and Polars 1.44, and
with the guest's `arrays.LARGE` at 16 bytes, so that these count as large. Never write it again.
"""

CELL = """
import decimal, os, random, numpy as np, pandas as pd, polars as pl
numbers = np.arange(6)
odd, fixed = numbers[1::2], np.broadcast_to(numbers, (2, 6))
frame = pd.DataFrame({"n": numbers, "text": list("abcdef")})
frame["thing"] = pd.Series(["é", None, 1.5, "é", b"x", decimal.Decimal(2)], dtype=object)
column, renamed = frame.n, frame.add_prefix("_")
polar = pl.DataFrame({"n": range(6), "text": ["long enough to have a buffer"] * 6})
os.environ["MODE"] = "test"
random.seed(1); np.random.seed(1)
decimal.getcontext().prec = 3
pd.set_option("display.max_rows", 7); np.set_printoptions(precision=1)
"""

# In order: some change the state.
FACTS = {
    "numbers[1] = 9; odd.tolist(), int(fixed[1, 1]), fixed.flags.writeable": (
        "([9, 3, 5], 9, False)"
    ),
    "frame.loc[0, 'n'] = 7; column[1] = 8; [*frame.n[:2], *column[:2], *renamed._n[:2]]": (
        "[7, 1, 0, 8, 0, 1]"
    ),
    "frame.thing.tolist(), frame.text.sum()": (
        "(['é', None, 1.5, 'é', b'x', Decimal('2')], 'abcdef')"
    ),
    "polar.row(5)": "(5, 'long enough to have a buffer')",
    "os.environ['MODE'], random.randint(0, 10**6), np.random.randint(100)": "('test', 140891, 37)",
    "decimal.Decimal(1) / 3, pd.options.display.max_rows, np.ones(1) / 3": (
        "(Decimal('0.333'), 7, array([0.3]))"
    ),
}
