"""The code on these pages runs as it stands, and every link between the pages leads somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def run_blocks(page, folder):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    assert blocks
    command = [sys.executable, "-c", "\n".join(blocks)]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


def test_readme_prints_what_it_says(tmp_path):
    printed = run_blocks("README.md", tmp_path)
    promised = re.findall(r"^    # (.*)", (ROOT / "README.md").read_text(), re.M)

    assert re.search(r"north +8", printed)
    assert printed.splitlines()[-1] == " ".join(promised)


def test_api_page_runs(tmp_path):
    assert re.search(r"north +8", run_blocks("docs/reference/api.md", tmp_path))


def test_structured_page_runs(tmp_path):
    table, chart = run_blocks("docs/guides/tables-and-charts.md", tmp_path).splitlines()
    assert table == "['region', 'total'] [['north', 8], ['south', 4]] 2"
    assert chart.startswith("matplotlib Sales [{'label': 'north', 'group': 'total', 'value': 8")


def test_disk_page_runs(tmp_path):
    assert "the files in /workspace were kept" in run_blocks("docs/guides/disk.md", tmp_path)


def test_jobs_page_runs(tmp_path):
    assert run_blocks("docs/guides/jobs.md", tmp_path) == "0\n1\n2\n"


def test_profiles_page_runs(tmp_path):
    assert run_blocks("docs/reference/profiles.md", tmp_path) == "large {'user': '7'} 'eu'\n"


def test_files_page_runs(tmp_path):
    run_blocks("docs/guides/files.md", tmp_path)
    assert "north,8" in (tmp_path / "totals.csv").read_text()


def test_commands_page_runs(tmp_path):
    assert run_blocks("docs/guides/commands.md", tmp_path) == "2\n sorted.txt\nHELLO\n"


def test_languages_page_runs(tmp_path):
    assert run_blocks("docs/guides/languages.md", tmp_path) == "hello world\nNameError\n"


def test_checkpoints_page_runs(tmp_path):
    run_blocks("docs/guides/checkpoints.md", tmp_path)
    assert (tmp_path / "chat.checkpoint").exists()


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
