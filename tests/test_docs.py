"""The manual's code runs as it stands, and its site has the whole API and a search that works."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

import kernelpool
from support.needs import need_program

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


def test_quickstart_runs(tmp_path):
    printed = run_blocks("docs/quickstart.md", tmp_path)

    assert re.fullmatch(r"42\n.*north +8.*\ntimeout lost kept\nTimeout.*\nhello\n", printed, re.S)
    assert (tmp_path / "totals.png").read_bytes().startswith(b"\x89PNG")
    assert "north,8" in (tmp_path / "totals.csv").read_text()


def test_agent_page_runs(tmp_path):
    printed = run_blocks("docs/guides/agent.md", tmp_path)
    assert printed == "7\n"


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


@pytest.mark.parametrize("page", sorted(ROOT.glob("*.md")), ids=lambda p: p.name)
def test_links_from_outside_the_site_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", folder]
    subprocess.run(command, cwd=ROOT, check=True)
    return folder


def test_api_page_has_every_public_name_with_its_docstring(site):
    page = (site / "reference/api/index.html").read_text()
    named = re.findall(r'id="kernelpool\.(\w+)"|<code>(Async\w+)</code>', page)

    assert {name for name in kernelpool.__all__ if name[0] != "_"} <= set(map("".join, named))
    assert "Run a cell, after the ones before it." in page  # only AsyncSession.run has it in source
    assert "Args:" not in page


def test_search_finds_the_page_for_what_people_look_for(site):
    chromium = need_program("chromium", "chromium-browser")
    wanted = {
        "authentication": "guides/authentication/",
        "environment variable": "reference/settings/",
        "troubleshooting": "guides/troubleshooting/",
        "upload": "guides/files/",
        "idle_timeout": "reference/settings/",
    }
    urls = []

    def serve(route):
        urls.append(route.request.url)
        path = site / urlsplit(route.request.url).path.lstrip("/")
        route.fulfill(path=path / "index.html" if path.is_dir() else path)

    def search():
        with sync_playwright() as playwright:
            quiet = ["--host-resolver-rules=MAP * ~NOTFOUND"]
            page = playwright.chromium.launch(executable_path=chromium, args=quiet).new_page()
            page.context.route("**", serve)
            for words, path in wanted.items():
                page.goto("http://manual.test/")
                expect(page.get_by_text("Type to start searching")).to_be_attached(timeout=120_000)
                page.get_by_role("textbox", name="Search").press_sequentially(words)
                first = page.locator(f'.md-search-result__item:nth-child(-n+3) a[href*="{path}"]')
                expect(first.first).to_be_visible(timeout=60_000)

    with ThreadPoolExecutor() as thread:  # Playwright leaves a running loop on its own
        thread.submit(search).result()
    assert {urlsplit(url).hostname for url in urls} == {"manual.test"}
