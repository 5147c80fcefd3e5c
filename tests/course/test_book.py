"""The built book, in a browser that can reach nothing but the book's own files."""

import os
import shutil
from contextlib import chdir
from pathlib import Path
from urllib.parse import unquote, urlparse
from urllib.request import url2pathname

import pytest
from playwright.sync_api import sync_playwright

from cfxlib.course import building

ROOT = Path(__file__).parents[2]
BROWSER = os.environ.get("CFX_BROWSER") or shutil.which("chromium") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not BROWSER, reason="needs Chromium on the PATH or in CFX_BROWSER")


@pytest.fixture(scope="module")
def book(tmp_path_factory):
    with chdir(ROOT):
        return building.build_book(html=tmp_path_factory.mktemp("book") / "html").parent


@pytest.fixture(scope="module")
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER)
        yield browser.new_context(offline=True, viewport={"width": 390, "height": 800}).new_page()
        browser.close()


def test_every_page_works_offline_at_phone_width(book, page):
    problems, links, anchors = [], set(), {}
    page.on("requestfailed", lambda request: problems.append(request.url))
    page.on("pageerror", lambda error: problems.append(str(error)))
    for path in [*book.glob("book/**/*.html"), *book.glob("chapters/*.html")]:
        page.goto(path.as_uri())
        page.wait_for_function(
            "[...document.querySelectorAll('.math')].every(m => m.querySelector('svg'))"
        )
        assert not page.locator("[data-mjx-error], mjx-merror").count(), path
        assert page.evaluate(
            "[...document.images].every(i => i.naturalWidth && i.alt.length > 12)"
        ), path
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), path
        links |= set(page.evaluate("[...document.links].map(a => a.href)"))
        anchors[path] = page.evaluate("[...document.querySelectorAll('[id]')].map(e => e.id)")
    assert not problems
    for link in filter(lambda link: link.scheme == "file", map(urlparse, links)):
        path = Path(url2pathname(link.path))
        assert path.exists() and (not link.fragment or unquote(link.fragment) in anchors[path]), (
            link
        )
    assert sum(link.endswith(".ipynb") for link in links) == 9


@pytest.mark.parametrize(("menu", "entry"), [("primary", "Choosing"), ("secondary", "Exercises")])
def test_both_menus_open_on_a_phone(book, page, menu, entry):
    page.goto((book / "chapters/01_baseline.html").as_uri())
    page.locator(f".{menu}-toggle:visible").click()
    page.locator("dialog[open]").get_by_text(entry).wait_for(timeout=5000)


def test_search_finds_a_term(book, page):
    page.goto((book / "search.html").as_uri() + "?q=consensus")
    page.wait_for_selector("#search-results a[href*='05_cola_dce']")
    assert page.locator("#search-results li").count() >= 2


def test_the_slider_wipes_from_the_photo_to_the_graft(book, page):
    page.goto((book / "chapters/08_graft.html").as_uri())
    slider, after = page.locator(".cfx-slider input").first, page.locator(".cfx-slider img").nth(1)
    for key, hidden in {"Home": "0%", "End": "100%"}.items():
        slider.press(key)
        assert after.evaluate("image => image.style.clipPath").endswith(f" {hidden})")


@pytest.mark.parametrize("chapter", ["01_baseline", "05_cola_dce"])
def test_the_slider_steps_through_the_frames(book, page, chapter):
    page.goto((book / f"chapters/{chapter}.html").as_uri())
    shown = page.locator(".cfx-frame:visible")
    first = shown.inner_text()
    page.locator(".cfx-player input").press("End")
    assert shown.count() == 1 and shown.inner_text() != first
