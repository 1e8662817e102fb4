"""What the demo does. The cells stand in for those that a model would write."""

from __future__ import annotations

import itertools
import tempfile
from contextlib import ExitStack
from pathlib import Path

from ...config import Options
from ...errors import KernelPoolError
from ...limits import Limits
from ...sync import Pool, Session
from .display import Display

DATA = Path(__file__).with_name("penguins.csv")
CREDIT = (
    "Data: Kristen Gorman and the Palmer Station LTER (Gorman, Williams and Fraser, 2014), "
    "packaged by Allison Horst, Alison Hill and Kristen Gorman. CC0."
)

LOAD = """\
import pandas as pd
df = pd.read_csv("penguins.csv")
df.shape"""

GROUP = """\
mass = df.groupby("species").body_mass_g
summary = mass.agg(rows="size", mean_g="mean").round(2)
summary"""

PLOT = """\
import matplotlib.pyplot as plt
for species, birds in df.groupby("species"):
    plt.scatter(birds.flipper_length_mm, birds.body_mass_g,
                label=species, alpha=0.7)
plt.gca().set(title="Penguins at Palmer Station",
              xlabel="Flipper length (mm)", ylabel="Body mass (g)")
plt.legend()
plt.show()"""

REPORT = """\
with open("report.md", "w") as report:
    print("# Mean body mass by species\\n", file=report)
    for name, rows, mean in summary.itertuples():
        print(f"- {name}: {mean:.2f} g ({rows} penguins)", file=report)"""

LOOP = """\
while True:
    pass"""

RELOAD = """\
import pandas as pd
df = pd.read_csv("penguins.csv")
df.groupby("species").body_mass_g.mean().idxmax()"""

BLOW_UP = """\
copies = []
while True:
    copies.append(df.body_mass_g.repeat(10_000))"""

REREAD = """print(open("report.md").read())"""

SNOOP = """\
import os
print("files:", os.listdir(), " df defined:", "df" in globals())"""


def run_demo(options: Options) -> None:
    display = Display()
    display.heading("kernelpool demo")
    display.paragraph(
        'Each cell below runs in a container with no network and 512 MiB of memory. "code" is '
        'what a model might send, and "told" is what it gets back.'
    )
    with ExitStack() as stack:
        with display.step("Start a pool of four warm sandboxes (the first run builds the image)"):
            pool = stack.enter_context(Pool(**options, warm=4, timeout=60, limits=Limits("512m")))
            pool.wait()
        folder = new_folder()
        display.heading("1. A conversation about penguins")
        with display.step("Lease a sandbox for Ada"):
            session = pool.lease("ada")
        _analyse(display, session, folder)
        display.heading("2. Things go wrong, and work goes on")
        _recover(display, session)
        display.heading("3. Another conversation finds nothing of the first")
        with display.step("Lease a sandbox for Ben"):
            session = pool.lease("ben")
        display.cell(session, "Look for Ada's files and variables", SNOOP)
        with display.step("Close the pool, which removes every container"):
            pool.close()
    display.heading("Done")
    display.paragraph(f"The plot and the report are in {folder}. To run code of your own:")
    display.detail("kernelpool run analysis.py --input data.csv --output results")
    display.paragraph(CREDIT, "dim")


def _analyse(display: Display, session: Session, folder: Path) -> None:
    with display.step(f"Upload {DATA.name}"):
        session.files.upload(DATA)
    display.cell(session, "Load it", LOAD)
    display.cell(session, "Group it: df is still there", GROUP)
    images = display.cell(session, "Plot it", PLOT).images
    if not images:
        raise KernelPoolError("The plot gave no image. Try the demo with the default image.")
    images[0].save(folder / "penguins.png")
    display.detail(f"saved as {folder / 'penguins.png'}")
    display.cell(session, "Write a report", REPORT)
    with display.step("Fetch the report"):
        report = session.files.download("report.md", folder)
    display.detail(f"saved as {report}")


def _recover(display: Display, session: Session) -> None:
    display.cell(session, "Loop for ever, with a timeout of 2 s", LOOP, "timeout", timeout=2)
    display.cell(session, "Go on in a fresh sandbox, with the same files", RELOAD)
    display.cell(session, "Use up the memory", BLOW_UP, "oom")
    display.cell(session, "Go on again", REREAD)


def new_folder() -> Path:
    """demo-output, or demo-output-2 and so on: one that did not exist, so nothing is replaced."""
    for number in itertools.count(1):
        folder = Path("demo-output" if number == 1 else f"demo-output-{number}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        except OSError:  # the working directory is read-only
            folder = Path(tempfile.mkdtemp(prefix="kernelpool-demo-"))
        break
    return folder
