import http.client
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from junitparser import JUnitXml

from farm.reports.charts import thin
from tests.helpers.commands import start_farm

HOSTILE = "<img src=x onerror=alert(1)><!channel>"
SUITE = f"""
    name: nightly
    webhook: HOOK
    jobs:
      - name: "{HOSTILE}"
        stages:
          - kind: train
            run: printf '\\x01</pre><script>document.title=1</script>\\n'; python fake.py steps=60 shift=${{BAD:-1}} onset=20
            steps: 60
            checks: {{speed: false}}
      - name: resumed
        resources: {{gpus: 1}}
        checks: {{speed: false}}
        stages:
          - {{kind: train, run: python fake.py}}
          - {{kind: resume, run: "python fake.py first=11 shift=${{BAD:-1}}", from_step: 10}}
          - {{kind: command, run: "true"}}
"""


@pytest.fixture
def posts(monkeypatch):
    received = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"])
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HOOK", f"http://127.0.0.1:{server.server_port}/secret")
        yield received
        server.shutdown()


@pytest.fixture
def red_night(run_suite, monkeypatch, posts):
    run_suite(SUITE, repeat=3)
    monkeypatch.setenv("BAD", "1.01")
    return run_suite(SUITE)


def test_junit_and_the_webhook_which_tells_only_of_changes(red_night, run_suite, monkeypatch, posts):
    cases = [case for suite in JUnitXml.fromfile(str(red_night.folder / "junit.xml")) for case in suite]
    assert [[type(each).__name__ for each in case.result] for case in cases] == [
        ["Failure"],
        [],
        ["Failure"],
        ["Skipped"],
    ]
    assert HOSTILE in cases[0].classname and "above its baseline" in cases[0].result[0].message
    run_suite(SUITE)
    monkeypatch.delenv("BAD")
    run_suite(SUITE)
    failure, recovery = posts
    assert "&lt;!channel&gt; / train regressed: loss is 1.00% above" in failure and "resumed has recovered" in recovery


def test_the_report_in_chromium(red_night):
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("needs chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        backgrounds, requests = set(), []
        for scheme in ("light", "dark"):
            page = browser.new_page(color_scheme=scheme, viewport={"width": 1280, "height": 800}, offline=True)
            page.on("request", lambda request: requests.append(request.url))
            page.goto((red_night.folder / "report.html").as_uri())
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(backgrounds) == 2 and all(url.endswith("report.html") for url in requests)
        assert page.locator("script, img").count() == 0
        first, second = page.locator("article").all()
        assert HOSTILE in first.inner_text() and f"farm accept {red_night.result.run}" in first.inner_text()
        for part in (".finding", "polygon.band", "text.stop", "pre.log"):
            box = first.locator(part).first.bounding_box()
            assert box["width"] > 0 and box["y"] + box["height"] < 800
        assert second.locator("polyline.original").count() == 1
        assert page.locator(".grid tr").nth(2).locator("td").all_text_contents() == ["✓", "✓", "✓", "✗"]
        assert "GPU" in page.locator(".lane > span").first.text_content()


def test_serving_stays_on_loopback_and_inside_the_run(run_suite):
    run_suite("jobs: [{name: j, stages: [{kind: command, run: echo hello}]}]")
    server = start_farm("report", "--serve")
    try:
        address = server.stdout.readline().strip().removeprefix("http://").rstrip("/")

        def get(path, **headers):
            connection = http.client.HTTPConnection(address)
            connection.request("GET", path, headers=headers)
            return (response := connection.getresponse()).status, response.read()

        assert address.startswith("127.0.0.1:") and b"<h1>" in get("/")[1]
        assert get("/stages/j/command/log.txt") == (200, b"hello\n")
        assert (get("/../suite.yaml")[0], get("/", Host="other.example")[0]) == (404, 403)
    finally:
        server.kill()
        server.communicate()


def test_thinning_keeps_a_spike():
    values = [1.0] * 100_000
    values[54_321] = 9.0
    points = thin(range(len(values)), values)
    assert len(points) <= 402 and (54_321, 9.0) in points
