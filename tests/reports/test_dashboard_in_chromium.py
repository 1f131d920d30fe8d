import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.helpers.histories import Night, commit_of, generate, run_of
from tests.reports.test_dashboard import build, keep_folder, sql

HOSTILE = "</script><img src=x onerror=alert(1)>\"'../{{7*7}}\x1b"
JOBS = ["gpt", "flaky", HOSTILE]


def story(job, night):
    if job == 1:
        return Night(flaky=night == 35)
    if job == 2:
        return (
            Night(status="regressed", finding=HOSTILE, cause=HOSTILE, packages={HOSTILE: HOSTILE})
            if night == 39
            else Night()
        )
    if night >= 38:
        return Night(status="regressed", loss=1.02 * 1.05)
    return Night(
        loss=1.02 if night >= 10 else 1,
        accepted=night == 10,
        step_time=1.3 if night >= 25 else 1,
        packages={"torch": "3.0"} if night >= 25 else {},
    )


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("needs chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        yield browser


@pytest.fixture
def visit(browser, tmp_path):
    """Opens the site's first page. No page may have an error, or ask for anything outside the site."""
    generate(None, JOBS, 40, story, points=300)
    sql("UPDATE farm_series SET name = ? WHERE name = 'lr'", HOSTILE)
    keep_folder(38)
    build()
    problems, pages = [], []

    def visit(base="", **options):
        base = base or f"{tmp_path.as_uri()}/site/"
        pages.append(page := browser.new_page(**{"viewport": {"width": 1280, "height": 800}} | options))
        for event in ("pageerror", "dialog", "console"):
            page.on(event, lambda problem: problems.append(problem))
        page.on("request", lambda request: request.url.startswith(base) or problems.append(request.url))
        page.goto(f"{base}index.html")
        return page

    yield visit
    for page in pages:
        page.close()
    assert not problems


def follow(page, action):
    with page.expect_navigation():
        action()


def test_from_the_first_screen_to_the_curves_and_the_report_by_keyboard(visit):
    page = visit(offline=True)
    card = page.locator("article", has_text="gpt / train")
    assert commit_of(38)[:10] in card.inner_text() and "weight_decay is 0.1" in card.inner_text()
    for box in (card.bounding_box(), page.locator("#flaky", has_text="flaky / train").bounding_box()):
        assert box["y"] + box["height"] < 800
    assert page.locator(".nights a[tabindex='0']").count() == 1
    page.locator(".nights a[tabindex='0']").focus()
    for key in ("End", "ArrowDown", "ArrowLeft", "ArrowLeft"):
        page.keyboard.press(key)
    follow(page, lambda: page.keyboard.press("Enter"))
    assert page.locator("h1").inner_text().startswith("gpt") and run_of(37) in page.locator("tr:target").inner_text()

    charts = {figure.locator("b").first.inner_text(): figure for figure in page.locator(".trend").all()}
    assert {"loss", "eval_loss", "grad_norm", "step time, s", "peak GPU memory, GiB", "peak host memory, GiB"} < set(
        charts
    )
    assert charts["loss"].locator("svg a").count() == 40 and charts["loss"].locator("a.outside").count() == 2
    assert charts["loss"].locator("path.mark").evaluate_all("marks => marks.map(mark => mark.classList[1])") == [
        "accept",
        "packages",
        "packages",
    ]
    assert f"{commit_of(24)[:10]}..{commit_of(25)[:10]}" in charts["step time, s"].locator("path.change").text_content()

    def gaps():
        return [
            float(each)
            for each in page.locator(".overlay svg").last.locator("text[text-anchor=end]").all_text_contents()
        ]

    assert page.locator(".overlay svg").first.locator("polyline").count() == 2 and 4 <= max(gaps()) <= 5
    page.get_by_role("combobox", name="Run A").select_option("20")
    page.get_by_role("combobox", name="Run B").select_option("0")
    assert 1.5 <= max(gaps()) <= 2 and "Run A ends at step 1000" in page.locator(".overlay").inner_text()

    charts["loss"].locator("svg a[tabindex='0']").focus()
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowLeft")
    assert commit_of(38)[:10] in charts["eval_loss"].locator(".readout").inner_text()
    follow(page, lambda: page.keyboard.press("Enter"))
    assert page.url.endswith(f"reports/{run_of(38)}/report.html") and run_of(38) in page.locator("header").inner_text()


def test_on_a_phone_in_the_dark_from_a_servers_subfolder_with_hostile_text(visit):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=Path.cwd())) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            phone = {"viewport": {"width": 375, "height": 700}, "is_mobile": True, "has_touch": True}
            page = visit(f"http://127.0.0.1:{server.server_port}/site/", color_scheme="dark", **phone)

            def check():
                assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(15, 19, 24)"
                assert page.evaluate("document.documentElement.scrollWidth") == 375
                assert page.locator("img, body script").count() == 0
                assert page.locator("article").first.inner_text().count(HOSTILE[:-1]) >= 3

            check()
            assert page.locator(".on-phone", has_text="Flaky: flaky").bounding_box()["y"] < 700
            name, latest = (
                page.locator(".nights tbody tr").last.locator("a").nth(index).bounding_box() for index in (0, -1)
            )
            assert name["height"] < 30 and name["x"] > 0 and latest["x"] + latest["width"] <= 375
            follow(page, page.locator("article h2 a").first.tap)
            check()
            assert HOSTILE[:-1] in "".join(page.locator("option").all_text_contents())
            page.locator(".trend svg").first.tap(position={"x": 5, "y": 50})
            assert commit_of(0)[:10] in page.locator(".readout").first.inner_text()
        finally:
            server.shutdown()
