"""What cells set inside modules."""

import base64
import json

SETTINGS = """
import csv, decimal, locale, logging, os, random, socket, sys, time, warnings
import matplotlib.pyplot as plt, numpy as np, pandas as pd, polars as pl, sklearn
random.seed(1); random.random(); np.random.seed(2); np.random.normal()
os.environ["TZ"] = "XYZ-5"; time.tzset()
decimal.getcontext().prec = 4; decimal.getcontext().traps[decimal.DivisionByZero] = False
pd.set_option("display.max_rows", 7); pd.options.display.float_format = lambda n: f"{n:.{digits}f}"
plt.style.use("ggplot"); plt.rcParams["figure.figsize"] = 3, 2
np.set_printoptions(precision=2); np.seterr(divide="ignore")
pl.Config.set_tbl_rows(2); sklearn.set_config(transform_output="pandas")
warnings.filterwarnings("ignore", "noisy"); sys.setrecursionlimit(4321)
logging.basicConfig(level="INFO", format="{levelname}! {message}", style="{")
csv.field_size_limit(99); socket.setdefaulttimeout(9); locale.setlocale(locale.LC_ALL, "C")
digits = 1
"""
FACTS = [
    "random.random(), np.random.normal(), np.random.random()",
    "time.strftime('%Z'), locale.setlocale(locale.LC_ALL)",
    "decimal.Decimal(1) / 3, decimal.Decimal(1) / 0",
    "digits = 3; pd.Series(range(99)) / 3",
    "plt.rcParams['axes.facecolor'], plt.rcParams['figure.figsize']",
    "np.ones(2) / [3, 0]",
    "pl.Series(range(9)), sklearn.get_config()",
    "warnings.warn('noisy'); logging.info('said'); sys.getrecursionlimit()",
    "csv.field_size_limit(), socket.getdefaulttimeout()",
]


def outcomes(session):
    results = [session.run(code) for code in FACTS]
    assert all(result.ok and not result.notice for result in results), results
    return [(result.value, result.stderr) for result in results]


def test_settings_come_back(session):
    assert session.run(SETTINGS).ok
    with session.fork() as fork:
        assert outcomes(fork) == outcomes(session)
        assert len(fork.run("plt.plot([1])").images) == 1


def test_only_what_cells_changed_is_saved(make_pool, tmp_path):
    def lease(word, digits, **options):
        setup = (
            f"import decimal, os, random; os.environ['SET_UP'] = '{word}-secret'\n"
            f"decimal.getcontext().prec = {digits}; random.seed({digits})"
        )
        env = dict.fromkeys(("TOKEN", "CHANGED", "REMOVED"), f"{word}-secret")
        return make_pool(warm=0, env=env, setup=setup).lease(**options)

    old = lease("old", 5)
    old.run(
        "os.environ['CHANGED'] = 'mine'; del os.environ['REMOVED']\n"
        "decimal.getcontext().rounding = decimal.ROUND_UP"
    )
    checkpoint = old.fork().checkpoint()  # what was restored still counts as changed
    checkpoint.save(tmp_path / "saved")
    result = lease("new", 3, restore=checkpoint).run(
        "print(*map(os.getenv, ('TOKEN', 'SET_UP', 'CHANGED', 'REMOVED')), "
        "decimal.Decimal(1) / 3)\n"
        "random.random() == random.Random(3).random()"
    )

    assert (result.stdout, result.value) == ("new-secret new-secret mine None 0.334\n", "True")
    stream = (tmp_path / "saved").read_bytes().split(b"\n", 2)[2]
    modules = json.loads(stream[4 : 4 + int.from_bytes(stream[:4], "big")])["modules"]
    assert set(modules) == {"os.environ", "the decimal context"}
    assert b"secret" not in base64.b64decode(modules["os.environ"])
