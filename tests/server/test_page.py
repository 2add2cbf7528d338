"""The page at `/`, in a real browser."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.process import PATIENCE, wait_until
from tests.server.scripted import scripted_server

pytestmark = pytest.mark.slow

ONLY_LOOPBACK = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"),
    *("--no-first-run", "--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
]
MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b> &amp;"


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("needs Chromium on the PATH")
    expect.set_options(timeout=PATIENCE * 100)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=ONLY_LOOPBACK, timeout=PATIENCE * 1000)


@pytest.fixture
def page(browser):
    """The test fails if a script raises or the page breaks its own content security policy."""
    faults = []
    with browser.new_context() as context:
        page = context.new_page()
        page.set_default_timeout(PATIENCE * 100)
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        yield page
    assert faults == []


def send(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def wait_for_answers(page, count):
    expect(page.locator(".answer .speed b:first-child")).to_have_count(count)
    expect(page.get_by_role("button", name="Send")).to_be_visible()


def test_the_page_asks_for_the_key_and_colours_the_tokens_that_were_foreseen(page, server):
    page.goto(f"http://127.0.0.1:{server.port}/")
    for asked, key in ("Enter the server's API key", "wrong"), ("That key is wrong", server.key):
        page.get_by_label(asked).fill(key)
        page.keyboard.press("Enter")
    page.get_by_label("Model").select_option("alias")
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("Temperature").fill("0")
    send(page, "Hello")
    wait_for_answers(page, 1)

    messages = [{"role": "user", "content": "Hello"}]
    whole = server.client.chat.completions.create(model="tiny", messages=messages, temperature=0)
    tokens, accepted = whole.usage.completion_tokens, whole.usage.completion_tokens_details.accepted_prediction_tokens
    assert page.locator(".text").text_content() == whole.choices[0].message.content
    coloured = page.locator(".text [data-drafter=model]")
    assert 0 < len("".join(coloured.all_text_contents())) < len(whole.choices[0].message.content)
    expect(coloured.first).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")
    speed = re.fullmatch(r"(\d+) tokens [\d.]+ tokens a second ([\d.]+) tokens a pass ", page.text_content(".speed"))
    # Each pass writes its accepted guesses and one token more, which the limit may take from the last.
    assert int(speed[1]) == tokens
    assert speed[2] in [f"{(tokens - 1) / (tokens - accepted - 1 + cut):.2f}" for cut in (0, 1)]


def test_a_models_text_stays_text_and_its_thoughts_are_folded_under_a_root_path(page, tiny_target):
    with scripted_server(tiny_target, reasoning_parser="auto", root_path="/llm") as server:
        server.worker.text = f"<think>\nHm, {MARKUP}\n</think>\n\n{MARKUP}"
        root, asked = f"http://127.0.0.1:{server.port}/llm", []
        page.on("request", lambda request: asked.append(request.url))
        assert "default-src 'none'" in page.goto(root).headers["content-security-policy"]
        expect(page.get_by_label("Model")).to_have_value("tiny")
        send(page, MARKUP)
        wait_for_answers(page, 1)
        assert [page.text_content(each) for each in (".question", ".text")] == [MARKUP] * 2
        assert (page.locator("#messages img, .text b").count(), page.title()) == (0, "Forerun")
        expect(page.locator(".thoughts")).to_be_hidden()
        page.get_by_text("Thoughts").click()
        assert page.inner_text(".thoughts").strip() == f"Hm, {MARKUP}"
        assert [url for url in asked if not url.startswith(root)] == []


def test_the_conversation_outlasts_an_error_and_a_stop_but_not_a_new_chat(page, scripted):
    def last_prompt():
        return scripted.engine.tokenizer.decode(scripted.worker.admitted[-1].tokens)

    page.goto(f"http://127.0.0.1:{scripted.port}/")
    expect(page.get_by_label("Model")).to_have_value("tiny")
    scripted.worker.hold()
    scripted.worker.steps.release(3)
    send(page, "One")
    expect(page.locator(".speed")).to_contain_text("3 tokens")  # while the answer is still running
    page.get_by_role("button", name="Stop").click()
    wait_until(lambda: scripted.metric("vllm:request_success_total", finished_reason="abort"))
    scripted.worker.text = "Yes."
    scripted.worker.release()

    send(page, "X" * 40_000)
    expect(page.get_by_role("alert")).to_contain_text("too long")
    assert page.input_value("#message") == "X" * 40_000
    send(page, "Two")
    wait_for_answers(page, 2)
    assert last_prompt().split() == ["user", "One", "assistant", "xxx", "user", "Two", "assistant"]

    page.get_by_role("button", name="New chat").click()
    send(page, "Three")
    wait_for_answers(page, 1)
    assert last_prompt().split() == ["user", "Three", "assistant"]
