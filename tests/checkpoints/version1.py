"""The conversation that version1.checkpoint holds, and what must be true of it for ever.

That file was written once, under Python 3.10 with pandas 2.3 and numpy 2.2. Never write it again:
it stands for the checkpoints on users' disks.
"""

CELLS = [
    """
import collections, dataclasses, datetime, decimal, enum, functools, os, re, typing
import xml.etree.ElementTree
import numpy as np, pandas as pd

os.makedirs("data/empty")
with open("data/résumé.csv", "w") as out:
    out.write("city,sales\\nOslo,1.5\\nLima,2\\nOslo,3\\n")
with open("helper.py", "w") as out:
    out.write("def twice(n): return 2 * n\\n")
from helper import twice
os.chdir("data")
""",
    """
rate = 2
rows = [1, 2]
same_rows = rows
holder = {"rows": rows}
loop = []
loop.append(loop)
plain = (datetime.date(2020, 2, 29), decimal.Decimal("1.10"), {1, 2}, b"\\xff", re.compile("a+"))
counts = collections.defaultdict(lambda: rate)
grid = np.arange(6.0).reshape(2, 3)
sales = pd.read_csv("résumé.csv").assign(day=pd.date_range("2020-01-01", periods=3, tz="UTC"))
""",
    """
def scaled(n, by=1, *, plus=0):
    "Uses a global."
    return n * by * rate + plus

steps = [lambda n: n + 1, lambda n: n * 10]

def counter():
    count = 0
    def bump():
        nonlocal count
        count += 1
    return bump, lambda: count
bump, count = counter()
bump()

@functools.lru_cache(maxsize=99)
def fib(n):
    return n if n < 2 else fib(n - 1) + fib(n - 2)

class Shape:
    def name(self):
        return "shape"

class Square(Shape):
    def __init__(self, side):
        self.side = side
    def name(self):
        return "square " + super().name()
    @property
    def area(self):
        return self.side ** 2 * rate

@dataclasses.dataclass(order=True)
class Item:
    price: int
    tags: list = dataclasses.field(default_factory=list)
    def total(self):
        return self.price * rate

class Point(typing.NamedTuple):
    x: int
    y: int = 5
    def sum(self):
        return self.x + self.y

class Colour(enum.Enum):
    RED = 1

square, item, point, colour = Square(3), Item(4, ["a"]), Point(1), Colour.RED
""",
]

# In order: some change the state.
FACTS = {
    "os.getcwd(), sorted(os.listdir())": "('/workspace/data', ['empty', 'résumé.csv'])",
    "twice(4), xml.etree.ElementTree.fromstring('<a/>').tag, out.closed": "(8, 'a', True)",
    "same_rows is rows, holder['rows'] is rows, loop[0] is loop": "(True, True, True)",
    "plain[0].day, str(plain[1]), plain[4].pattern": "(29, '1.10', 'a+')",
    "plain[2:4]": "({1, 2}, b'\\xff')",
    "grid.__iadd__(1).tolist()": "[[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]",
    "sales.groupby('city').sales.sum().to_dict()": "{'Lima': 2.0, 'Oslo': 4.5}",
    "str(sales.day[2])": "'2020-01-03 00:00:00+00:00'",
    "rate = 3; scaled(2, plus=1), counts['new'], scaled.__doc__": "(7, 3, 'Uses a global.')",
    "[step(2) for step in steps], bump(), count()": "([3, 20], None, 2)",
    "fib(30), fib.cache_info().maxsize": "(832040, 99)",
    "square.name(), square.area, isinstance(square, Shape)": "('square shape', 27, True)",
    "item, item.total(), Item(1) < item": "(Item(price=4, tags=['a']), 12, True)",
    "point, point.sum(), Point(2)._replace(x=0)": "(Point(x=1, y=5), 6, Point(x=0, y=5))",
    "colour is Colour.RED is Colour(1)": "True",
}
