"""The built book, in a browser that can reach nothing but the book's own files."""

from contextlib import chdir
from pathlib import Path
from urllib.parse import unquote, urlparse
from urllib.request import url2pathname

import pytest

from cfxlib.course import building

ROOT = Path(__file__).parents[2]
# Whether some table reaches past the page, with no sign of that above it.
UNSIGNED = """[...document.querySelectorAll('.bd-article table')].some(table => {
  const box = table.parentElement, sign = box.previousElementSibling;
  return box.scrollWidth > box.clientWidth + 1 && !(sign?.matches('.cfx-more') && !sign.hidden);
})"""


@pytest.fixture(scope="module")
def book(tmp_path_factory, browser):
    with chdir(ROOT):
        return building.build_book(html=tmp_path_factory.mktemp("book") / "html").parent


@pytest.fixture(scope="module")
def page(browser):
    return browser.new_context(offline=True, viewport={"width": 390, "height": 800}).new_page()


def test_every_page_works_offline_at_phone_width(book, page):
    problems, links, anchors = [], set(), {}
    page.on("requestfailed", lambda request: problems.append(request.url))
    page.on("pageerror", lambda error: problems.append(str(error)))
    for path in [*book.glob("book/**/*.html"), *book.glob("chapters/**/*.html")]:
        page.goto(path.as_uri())
        page.wait_for_function(
            "[...document.querySelectorAll('.math')].every(m => m.querySelector('svg'))"
        )
        assert not page.locator("[data-mjx-error], mjx-merror").count(), path
        assert page.evaluate(
            "[...document.images].every(i => i.naturalWidth && i.alt.length > 12)"
        ), path
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), path
        page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
        page.wait_for_function(f"!({UNSIGNED})", timeout=5000)
        links |= set(page.evaluate("[...document.links].map(a => a.href)"))
        anchors[path] = page.evaluate("[...document.querySelectorAll('[id]')].map(e => e.id)")
    assert not problems
    for link in filter(lambda link: link.scheme == "file", map(urlparse, links)):
        path = Path(url2pathname(link.path))
        assert path.exists() and (not link.fragment or unquote(link.fragment) in anchors[path]), (
            link
        )
    notebooks = {link for link in links if link.endswith(".ipynb")}
    assert len(notebooks) == 20
    for link in notebooks:
        assert "%pip install" in Path(url2pathname(urlparse(link).path)).read_text()


def test_results_fit_a_desktop_and_keep_their_row_names_on_a_phone(book, page, browser):
    wide = browser.new_page(viewport={"width": 1280, "height": 800})
    wide.goto((book / "book/reference/results.html").as_uri())
    wide.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
    tables = wide.locator(".cfx-table")
    assert tables.evaluate_all("all => all.every(t => t.scrollWidth <= t.clientWidth + 1)")
    assert all(tables.locator("th:first-child").all_inner_texts())

    page.goto((book / "chapters/06_evaluation.html").as_uri())
    table = page.locator(".cfx-more:visible + .cfx-table").first
    table.evaluate("table => table.scrollLeft = 9999")
    assert table.locator("td").first.bounding_box()["x"] >= table.bounding_box()["x"] - 1


def test_a_tap_enlarges_a_figure(book, page):
    page.goto((book / "chapters/01_baseline.html").as_uri())
    page.locator(".cell_output img").first.click()
    assert page.locator("dialog[open] img").bounding_box()["width"] > 900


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
    page.goto((book / "book/glossary.html").as_uri())
    page.go_back()
    is_at_start = page.locator(".cfx-player input").input_value() == "0"
    assert is_at_start == (shown.inner_text() == first)
