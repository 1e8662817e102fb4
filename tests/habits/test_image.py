"""Cells as models write them, which need nothing but what the default image holds."""

import pytest

from kernelpool import Limits, Pool
from support.cells import evaluate, value_of

FRAME = """
import io, pandas as pd
crops = pd.DataFrame({"crop": ["rye", "oat", "rye"], "hectares": [12, 30, 3]})
"""

# Each cell's last line, with the value that it must have.
CELLS = {
    "markdown": ("crops.to_markdown(index=False).splitlines()[3].split()[1]", "oat"),
    "latex": ("'oat & 30' in crops.to_latex()", True),
    "styles": ("'yellow' in crops.style.highlight_max('hectares').to_html()", True),
    "xml": ("pd.read_xml(io.StringIO(crops.to_xml())).hectares.tolist()", [12, 30, 3]),
    "untidy-html": (
        "pd.read_html(io.StringIO('<table><tr><th>n<tr><td>8'), flavor='bs4')[0].n.tolist()",
        [8],
    ),
    "excel": (
        "crops.to_excel('new.xlsx'); pd.read_excel('new.xlsx').hectares.tolist()",
        [12, 30, 3],
    ),
    "open-document": (
        """
import zipfile
kind = "application/vnd.oasis.opendocument.spreadsheet"
with zipfile.ZipFile("sheet.ods", "w") as sheet:
    sheet.writestr("mimetype", kind)
    sheet.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
    sheet.writestr("content.xml", '''<table:table table:name="s"><table:table-row>
<table:table-cell office:value-type="float" office:value="6"></table:table-cell>
</table:table-row></table:table>''')
pd.read_excel("sheet.ods", header=None).values.tolist()
""",
        [[6]],
    ),
    "old-excel": (
        """
import xlwt
book = xlwt.Workbook(); book.add_sheet("s").write(0, 0, 17); book.save("old.xls")
import xlrd
pd.read_excel("old.xls", header=None).values.tolist(), xlrd.open_workbook("old.xls")[0].nrows
""",
        ([[17]], 1),
    ),
    "polars": (
        """
import polars as pl
pl.from_pandas(crops).write_excel("crops.xlsx")
pl.read_excel("crops.xlsx").filter(pl.col("crop") == "rye")["hectares"].sum()
""",
        15,
    ),
    "sql": (
        """
import duckdb, sqlalchemy
crops.to_sql("crops", database := sqlalchemy.create_engine("sqlite://"))
pd.read_sql_table("crops", database).to_parquet("crops.parquet")
duckdb.sql("select max(hectares), now() from 'crops.parquet'").fetchone()[0]
""",
        30,
    ),
    "pdf": (
        """
import pdfplumber, pypdf, PyPDF2
from reportlab.pdfgen.canvas import Canvas
page = Canvas("note.pdf"); page.drawString(72, 720, "Harvest"); page.save()
with pdfplumber.open("note.pdf") as pdf:
    pdf.pages[0].to_image(resolution=20)
    readers = (pdf, pypdf.PdfReader("note.pdf"), PyPDF2.PdfReader("note.pdf"))
    texts = {reader.pages[0].extract_text().strip() for reader in readers}
texts
""",
        {"Harvest"},
    ),
    "office": (
        """
import docx, pptx
letter = docx.Document(); letter.add_table(1, 1).cell(0, 0).text = "rye"; letter.save("a.docx")
deck = pptx.Presentation()
deck.slides.add_slide(deck.slide_layouts[0]).shapes.title.text = "oat"; deck.save("a.pptx")
(docx.Document("a.docx").tables[0].cell(0, 0).text,
 pptx.Presentation("a.pptx").slides[0].shapes.title.text)
""",
        ("rye", "oat"),
    ),
    "statistics": (
        """
import statsmodels.api as sm
model = sm.formula.ols("hectares ~ C(crop)", crops).fit()
round(float(sm.stats.anova_lm(model).sum_sq.iloc[-1]), 3)
""",
        40.5,
    ),
    "algebra-and-graphs": (
        """
import networkx, sympy
str(sympy.factor("y**2 - 4")), networkx.shortest_path(networkx.cycle_graph(5), 0, 3)
""",
        ("(y - 2)*(y + 2)", [0, 4, 3]),
    ),
    "text-formats": (
        """
import bs4, markdown, pytz, yaml
(bs4.BeautifulSoup(markdown.markdown("*hay*"), "lxml").em.text, yaml.safe_load("a: [1]"),
 pytz.timezone("US/Pacific").zone)
""",
        ("hay", {"a": [1]}, "US/Pacific"),
    ),
    "fonts-by-file-name": (
        """
from PIL import ImageFont
names = ["arial.ttf", "DejaVuSansMono-Bold.ttf", "/usr/share/fonts/truetype/dejavu/DejaVuSerif.ttf",
         "LiberationSans-Bold.ttf", "NotoSansCJK-Regular.ttc", "NotoSansThai-Regular.ttf"]
[ImageFont.truetype(name, 9).getname()[0].split(" ", 1)[1] for name in names]
""",
        ["Sans", "Sans Mono", "Serif", "Sans", "Sans CJK JP", "Sans Thai"],
    ),
    "word-cloud": (
        "import wordcloud; wordcloud.WordCloud().generate('rye rye oat').words_['oat']",
        0.5,
    ),
    "completion": (
        "import jedi; [c.name for c in jedi.Script('import json; json.loa').complete()]",
        ["load", "loads"],
    ),
}

SHOWN = {
    "plotly": ("import plotly.express as px; px.pie(crops, 'crop', 'hectares').show()", "plotly"),
    "altair": ("import altair; altair.Chart(crops).mark_bar().encode(x='crop')", "vega"),
    "sympy": ("import sympy; sympy.sqrt(8)", "text/latex"),
    "animation": (
        """
import matplotlib.animation, matplotlib.pyplot as plt, PIL.Image
figure = plt.figure(figsize=(1, 1)); plt.close()
film = matplotlib.animation.FuncAnimation(figure, lambda n: figure.suptitle(n), frames=2)
film.save("film.gif", writer="pillow"); f"{PIL.Image.open('film.gif').n_frames} frames"
""",
        "2 frames",
    ),
}

SHELL = {
    "zip": ("zip -qr all d && unzip -qo all.zip -d out && cat out/d/t.csv | wc -l", "2"),
    "compression": ("xz -c d/t.csv | xzcat | bzip2 | bunzip2 | rev | head -1", "n;efac"),
    "iconv": (r"printf 'caf\351' | iconv -f cp1252 -t utf-8", "café"),
    "file": ("gzip -c d/t.csv > t.bin; file -b t.bin", "application/gzip"),
    "column": ("column -t -s';' d/t.csv | tail -1", "tea   12"),
    "xxd": ("xxd -l 4 d/t.csv | tr -s ' '", "00000000: 6361 6665 cafe"),
    "tree": ("tree d | tail -1", "└── t.csv"),
    "less": ("less d/t.csv | egrep -c 'a'", "2"),
}


@pytest.fixture(scope="module")
def analyst(pool_options):
    with (
        Pool(**pool_options | {"warm": 0, "limits": Limits("2g")}) as pool,
        pool.lease() as session,
    ):
        evaluate(session, FRAME)
        session.files.write("d/t.csv", "cafe;n\ntea;12\n")
        yield session


@pytest.mark.parametrize("kind", CELLS)
def test_library_does_its_everyday_job(analyst, kind):
    code, value = CELLS[kind]
    result = analyst.run(code)
    assert (value_of(result), result.stderr) == (value, "")


@pytest.mark.parametrize("kind", SHOWN)
def test_library_has_what_it_needs_to_display(analyst, kind):
    code, shown = SHOWN[kind]
    result = analyst.run(code)
    assert (result.status, result.stderr) == ("ok", ""), result.to_text()
    assert shown in str([output.get("data") for output in result.outputs])


@pytest.mark.parametrize("kind", SHELL)
def test_shell_has_the_everyday_commands(analyst, kind):
    line, printed = SHELL[kind]
    assert analyst.run(f"!{line}").stdout.strip() == printed


@pytest.mark.parametrize(
    "text, family",
    [("ข้าวไรย์ गेहूँ", "sans-serif"), ("Rye", "Arial"), ("Rye", "Times New Roman")],
)
def test_plot_finds_its_font_and_its_glyphs(analyst, text, family):
    result = analyst.run(f"""
import matplotlib.pyplot as plt
plt.title({text!r}, family={family!r}, weight="bold"); plt.xlabel({text!r}, family={family!r})
plt.savefig("plot.pdf"); plt.show()
""")
    assert (result.status, result.stderr, len(result.images)) == ("ok", "", 1)


def test_description_lists_the_libraries_and_no_font(pool):
    installed = pool.describe().rpartition("Installed: ")[2]
    names = {entry.split()[0] for entry in installed.split(", ")}
    assert {"duckdb", "lxml", "pandas", "pyarrow", "python-docx", "tqdm"} <= names
    assert not [name for name in names if "font" in name or "noto" in name]
    assert not names & {"ipykernel", "six"}


def test_description_lists_every_added_package_even_one_that_another_needs(make_pool):
    setup = """
import pathlib
for n in range(80):
    (folder := pathlib.Path(f"mine{n}-1.0.dist-info")).mkdir()
    metadata = f"Name: mine{n}\\nVersion: 1.0\\nRequires-Dist: mine{n + 1}"
    (folder / "METADATA").write_text(metadata)
    if n < 79:
        (folder / "REQUESTED").touch()
"""
    description = make_pool(setup=setup, warm=0).describe()
    assert [n for n in range(80) if f"mine{n} 1.0" not in description] == [79]


@pytest.mark.parametrize(
    "code, instead",
    [
        ("import fpdf", "reportlab"),
        ("import fitz", "pdfplumber"),
        ("import ace_tools as tools", "display(df)"),
        ("!pandoc a.md -o a.docx", "python-docx"),
        ("import subprocess; subprocess.run(['pdftotext', 'a.pdf'])", "pdfplumber"),
        ("import plotly.graph_objects as go; go.Figure().write_image('a.png')", "write_html()"),
        ("import altair; altair.Chart().mark_bar().save('a.png')", ".html"),
        ("import pandas; pandas.DataFrame().fillna(method='ffill')", "ffill()"),
        ("import pandas; pandas.DataFrame().applymap(str)", "map()"),
    ],
)
def test_what_is_left_out_has_its_substitute_named(analyst, code, instead):
    assert instead in analyst.run(code).notice
