"""What a cell finds in the real default image."""

import pytest

from kernelpool.image import ensure_image

# The guest does the same, as matplotlib wants a folder that it can write to.
MATPLOTLIB = """
import io, os, shutil
os.environ["MPLCONFIGDIR"] = shutil.copytree(os.environ["MPLCONFIGDIR"], "/tmp/.matplotlib")
"""


@pytest.fixture
def run(client, run_in):
    image = ensure_image(client)
    return lambda code, **options: run_in(image, code, **options)


def test_an_image_that_is_there_costs_one_lookup_and_no_output(client, monkeypatch, capfd):
    tag = ensure_image(client)
    capfd.readouterr()
    paths = []
    send = client.send
    monkeypatch.setattr(client, "send", lambda r, **k: paths.append(r.path_url) or send(r, **k))
    monkeypatch.setattr("subprocess.Popen", lambda *a, **k: pytest.fail("started a process"))

    assert ensure_image(client) == tag
    assert paths == [f"/v{client.api_version}/images/{tag}/json"]
    assert capfd.readouterr() == ("", "")


def test_an_analysis_runs_and_compiles_no_module(run):
    done = run("""
import importlib.machinery
compiled = []
loader = importlib.machinery.SourceFileLoader
original = loader.source_to_code
loader.source_to_code = lambda s, d, p, *a, **k: compiled.append(p) or original(s, d, p, *a, **k)

import cloudpickle, ipykernel.kernelapp, jedi, pandas as pd, requests, scipy.stats, sqlite3
from sklearn.linear_model import LinearRegression
pd.DataFrame({"x": [1, 2, 3], "y": [2, 4, 6]}).to_parquet("/tmp/a.parquet")
pd.read_parquet("/tmp/a.parquet").to_excel("/tmp/a.xlsx")
table = pd.read_excel("/tmp/a.xlsx", engine="openpyxl")
print(round(LinearRegression().fit(table[["x"]], table.y).coef_[0], 6), compiled)
""")
    assert (done.stdout, done.stderr) == ("2.0 []\n", "")


def test_the_pins_are_complete_but_for_debugpy(run):
    done = run("import os; os.system('python -m pip --no-cache-dir check')")
    (complaint,) = done.stdout.splitlines()
    assert complaint.startswith("ipykernel") and "requires debugpy" in complaint


def test_cjk_text_is_drawn_without_a_warning_in_any_style(run):
    done = run(f"""{MATPLOTLIB}
import matplotlib.pyplot as plt, seaborn

def draw(text, format="png"):
    plt.title(text, weight="bold")
    plt.xlabel(text)
    plt.savefig(picture := io.BytesIO(), format=format, dpi=40)
    plt.close()
    return picture.getvalue()

for change in (
    lambda: None,
    seaborn.set_theme,
    lambda: plt.style.use("default"),
    lambda: plt.rcParams.update({{"font.sans-serif": ["SimHei"]}}),
):
    change()
    draw("销售额 売上 매출 Łódź", "pdf")
    # Missing glyphs would all be the same box.
    print(draw("销") != draw("売"))
""")
    assert (done.stdout, done.stderr) == ("True\n" * 4, "")


def test_matplotlib_uses_the_font_cache_as_it_is(run):
    done = run(f"""{MATPLOTLIB}
def files():
    return {{entry.name: entry.stat().st_mtime_ns for entry in os.scandir("/tmp/.matplotlib")}}
before = files()
import matplotlib.pyplot
print(files() == before)
""")
    assert done.stdout == "True\n"


def test_time_zones_work_in_python_arrow_and_the_shell(run):
    done = run("""
import datetime, os, zoneinfo, pandas as pd, pyarrow as pa, pyarrow.compute as pc
noon = datetime.datetime(2025, 7, 1, 12, tzinfo=datetime.timezone.utc)
print(noon.astimezone(zoneinfo.ZoneInfo("Europe/Berlin")).hour)
print(pd.Timestamp(noon).tz_convert("Asia/Tokyo").hour)
print(pc.hour(pa.scalar(noon, pa.timestamp("s", "America/New_York"))), flush=True)
os.system("TZ=Asia/Kolkata date -d @0 +%H:%M")
""")
    assert done.stdout.split() == ["14", "21", "8", "05:30"]


def test_the_user_has_a_name_a_locale_a_resolver_and_certificates(run):
    done = run("""
import getpass, locale, os, socket, ssl
home = os.path.expanduser("~")
print(getpass.getuser(), home, os.stat(home).st_uid, locale.setlocale(locale.LC_ALL, ""))
authorities = ssl.create_default_context().cert_store_stats()["x509_ca"]
print(socket.gethostbyname("localhost"), authorities > 50)
""")
    assert done.stdout == "sandbox /home/sandbox 0 C.UTF-8\n127.0.0.1 True\n"


def test_everyday_shell_tools_work(run):
    done = run(r"""
import subprocess
subprocess.run(["bash", "-e", "-o", "pipefail", "-c", '''
cd /tmp; mkdir d; printf 'b 2\\na 1\\né 3\\n' > d/f; cp d/f d/g; mv d/g d/h; rm d/h
tar czf d.tgz d; rm -r d; gzip -dc d.tgz | tar x; sleep 0; ls d
find d -type f | xargs cat | sort | head -n 2 | tail -n 1 | sed s/b/c/ | grep c | awk '{print $1}'
env sh -c 'id -un'; printf é | wc -m
'''], check=True)
""")
    assert (done.stdout, done.stderr) == ("f\nc\nsandbox\n1\n", "")


def test_nothing_is_setuid_unreadable_or_a_download_tool(run):
    done = run("""
import os, shutil
print(list(filter(shutil.which, ["curl", "wget", "nc"])), flush=True)
os.system("find / -xdev ! -readable -prune -o -type f -perm /6000 -print")
# Debian keeps some files in these from users.
private = "'(' -path /etc -o -path /root -o -path /var ')'"
os.system(f"find / -xdev {private} -prune -o -type f ! -readable -print")
""")
    assert (done.stdout, done.stderr) == ("[]\n", "")
