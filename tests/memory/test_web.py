import shutil
import subprocess
import sys

import httpx
import pytest
from memory_kit import memory

QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def server(tiny):
    command = [sys.executable, "-m", "trainworks", "memory", "web", tiny.model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            (address,) = next(filter(None, (_addresses(line) for line in process.stderr)))
            with httpx.Client(base_url=address, timeout=300, trust_env=False) as client:
                yield client
        finally:
            process.kill()


def _addresses(line):
    return [word for word in line.split() if word.startswith("http://127.0.0.1:")]


def test_the_api_answers_as_the_command_does(server, tiny, capsys):
    fields = {"model": str(tiny.model), "seq_len": 100, "lora_rank": 2, "gpu": "h100"}
    options = ["--seq-len", 100, "--lora-rank", 2, "--gpu", "h100"]
    expected = memory(capsys, "estimate", tiny.model, *options)
    assert server.post("/api/estimate", json=fields).json() == expected


@pytest.mark.parametrize(
    ("body", "status", "said"),
    [
        ("{", 400, "not JSON"),
        (b"\xff\xfe\xfd", 400, "not JSON"),
        ("[" * 10000, 400, "not JSON"),
        ("[]", 400, "JSON object"),
        ('{"model": "' + "a" * 20000 + '"}', 413, "at most 16384 bytes"),
        ("{}", 422, "not offered"),
        ('{"model": ["tiny"]}', 422, "not offered"),
        ('{"model": "some/folder"}', 422, "not offered"),
        ('{"model": "tiny", "seqlen": 8}', 422, "Did you mean seq_len"),
        ('{"model": "tiny", "seq_len": "long"}', 422, "a whole number"),
        ('{"model": "tiny", "seq_len": 1000000}', 422, "at most 262144"),
        ('{"model": "tiny", "margin": NaN}', 422, "finite"),
        ('{"model": "tiny", "margin": ' + "9" * 500 + "}", 422, "a number"),
        ('{"model": "tiny", "dp": 8192}', 422, "at most 4096"),
        ('{"model": "tiny", "objective": "grpo", "batch_size": 99999}', 422, "tokens at once"),
        ('{"model": "tiny", "tp": 3}', 422, "must divide"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_told_why(server, body, status, said):
    reply = server.post("/api/estimate", content=body, headers={"Content-Type": "application/json"})
    assert reply.status_code == status and said in reply.json()["detail"]


def test_requests_that_another_site_could_make_are_refused(server):
    assert server.post("/api/estimate", content='{"model": "tiny"}').status_code == 415
    assert server.get("/", headers={"Host": "elsewhere.invalid"}).status_code == 400


def test_the_page_in_a_browser(server, tiny):
    api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    api.expect.set_options(timeout=120_000)
    with api.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=QUIET)
        page = browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page()
        asked, errors = [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(str(server.base_url))

        def enter(label, value):
            page.get_by_label(label).fill(value)
            page.get_by_label(label).press("Tab")

        verdict = page.locator("#verdict")
        api.expect(verdict).to_contain_text("Fits")
        enter("Memory, GiB", "1.25")
        enter("Micro-batch", "64")
        api.expect(verdict).to_contain_text("Doesn't fit")
        limit = float(page.locator(".limit").get_attribute("x1"))
        bar = page.locator("rect[data-phase=backward]").last
        assert float(bar.get_attribute("x")) + float(bar.get_attribute("width")) > limit

        api.expect(page.locator("#plans")).to_have_attribute("aria-busy", "false")
        page.get_by_role("button", name="Use").first.click()
        api.expect(verdict).to_contain_text("Fits")
        rows = int(page.get_by_label("Micro-batch").input_value())
        page.get_by_role("button", name="Copy").click()
        api.expect(page.locator("#copy")).to_have_text("Copied")
        copied = page.evaluate("navigator.clipboard.readText()")
        assert f"sft.micro_batch_tokens={rows * 2048} " in copied and str(tiny.model) in copied

        enter("Sequence length", "0")
        api.expect(page.get_by_role("alert")).to_contain_text("must be at least 4")
        browser.close()
    assert not errors and all(url.startswith(str(server.base_url)) for url in asked)
