"""The page at /, in headless Chromium."""

import concurrent.futures
import re

import pytest
from playwright.sync_api import expect, sync_playwright

from kernelpool import connect
from support.cells import SEGFAULT
from support.needs import need_program
from support.server import TOKEN

MARKUP = "<img src=x onerror=alert(1)><b id=injected>"
PLOT = f"""
from IPython.display import HTML, SVG
import matplotlib.pyplot as plt
print({MARKUP!r})
display(HTML({MARKUP!r}))
display(SVG('<svg xmlns="http://www.w3.org/2000/svg" onload="alert(2)" width="9" height="9"/>'))
plt.plot([1, 4, 9]);
"""


@pytest.fixture
def browse(server):
    """Runs a function with a page, on a thread: Playwright leaves a running loop on its own."""
    chromium = need_program("chromium", "chromium-browser")

    def visit(story):
        expect.set_options(timeout=120_000)
        with sync_playwright() as playwright:
            quiet = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
            page = playwright.chromium.launch(executable_path=chromium, args=quiet).new_page()
            page.set_default_timeout(120_000)
            faults, urls = [], []
            page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
            page.on("pageerror", faults.append)
            page.on("console", lambda said: "401" in said.text or faults.append(said.text))
            page.on("request", lambda request: urls.append(request.url))
            story(page)
            assert page.context.cookies() == []
        assert faults == []
        assert all(url.startswith((f"{server.url}/", "data:")) for url in urls)
        assert not any(TOKEN in url.partition("#")[0] for url in urls)

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        yield lambda story: thread.submit(visit, story).result()


def test_printed_address_opens_the_pool_and_users_text_stays_text(server, browse):
    with connect(server.url, token=TOKEN) as pool:
        pool.lease(MARKUP).run(SEGFAULT)
        pool.lease(MARKUP).run("1")

    def story(page):
        page.goto(f"{server.url}/#token={TOKEN}")
        expect(page.locator("#sessions .key")).to_have_text(MARKUP)
        expect(page.locator("#sessions")).to_contain_text("MiB")
        expect(page.locator("#ends tr")).to_contain_text(f"{MARKUP}crashed")
        expect(page.locator("#usage tr")).to_have_count(1)
        expect(page.locator("#usage td").nth(4)).to_have_text("2")
        expect(page.locator("#usage td").last).to_have_text(re.compile(r"[1-9]\d* MiB"))
        expect(page.locator("#warm")).to_have_text("1 of 1")
        expect(page.locator("#cell-chart circle.p50").first).to_be_visible()
        assert TOKEN not in page.url

        page.reload()
        page.fill("#code", PLOT)
        page.click("#run")
        expect(page.locator("#output pre")).to_contain_text(MARKUP)
        expect(page.locator("#output img")).to_have_count(2)
        plot = page.locator("#output img").last
        assert plot.evaluate("image => image.decode().then(() => image.naturalWidth)") > 300
        assert page.locator("#injected").count() == 0

    browse(story)


def test_without_a_token_the_page_shows_nothing_and_asks_for_one(server, browse):
    def story(page):
        refusal = page.goto(server.url)
        assert refusal.status == 401
        assert refusal.headers["content-security-policy"].startswith("default-src 'none'; script")
        page.fill("#token", "not-the-token")
        page.press("#token", "Enter")
        expect(page.locator("#refusal")).to_have_text("That token is wrong.")
        expect(page.locator("#board")).to_be_hidden()
        page.fill("#token", TOKEN)
        page.press("#token", "Enter")
        expect(page.locator("#link")).to_have_text("live")
        expect(page.locator("#board")).to_be_visible()

    browse(story)
