import json
import math
import os
import re
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.http import PATIENCE, serving

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "chrome"])), None)
PROMPT = "The meaning of life is"

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="no Chromium on PATH")]
expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=quiet)


@pytest.fixture
def page(browser):
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    context.set_default_timeout(PATIENCE * 1000)
    page, errors, addresses = context.new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: addresses.append(request.url))
    yield page
    context.close()
    assert not errors
    assert all(address.startswith("http://127.0.0.1:") for address in addresses)


def generate(page, prompt, status="token limit", **controls):
    page.get_by_label("Prompt", exact=True).fill(prompt)
    for name, value in {"temperature": 0, **controls}.items():
        page.locator(f"[name={name}]").fill(str(value))
    page.get_by_role("button", name="Generate").click()
    expect(page.locator("#status")).to_have_text(status)
    return page.locator("#output").text_content()


def test_tokens_stream_in_shaded_with_their_alternatives(page, trained_api, trained_reference):
    page.goto(trained_api.url)
    expect(page.locator("#model")).to_have_text(trained_api.upstream.engine.card.name)
    assert generate(page, PROMPT, max_tokens=12) == trained_reference.text(PROMPT, 12)
    expect(page.locator("#count")).to_have_text("12")
    expect(page.locator("#first")).to_have_text(re.compile(r"^\d+ ms$"))
    expect(page.locator("#rate")).to_have_text(re.compile(r"^\d+\.\d$"))

    tokens = page.locator("#output span")
    table = trained_api.choice(PROMPT, temperature=0, max_tokens=12, logprobs=5)["logprobs"]
    assert tokens.all_text_contents() == table["tokens"]
    colours = tokens.evaluate_all("all => all.map(t => getComputedStyle(t).backgroundColor)")
    shades = [float(re.findall(r"[\d.]+", colour)[3]) for colour in colours]
    logprobs = table["token_logprobs"]
    assert shades[logprobs.index(min(logprobs))] == max(shades) > min(shades)

    tokens.first.hover()
    shown = page.locator("#alternatives span").all_text_contents()
    top = table["top_logprobs"][0]
    assert list(map(json.loads, shown[::2])) == list(top)
    percents = [100 * math.exp(logprob) for logprob in top.values()]
    assert [float(text[:-1]) for text in shown[1::2]] == pytest.approx(percents, abs=0.1)


def test_markup_split_characters_and_stop_strings_show_as_plain_text(page, trained_api):
    page.goto(trained_api.url)
    prompt = "<img src=x onerror=fail()>😀<b>" * 5
    wanted = trained_api.choice(prompt, temperature=0, max_tokens=30, stop=")>😀")["text"]
    assert "<img" in wanted
    assert "😀" in wanted
    assert generate(page, prompt, "finished", max_tokens=30, stop=")>😀") == wanted
    assert page.locator("#text").text_content() == prompt + wanted
    page.locator("#output span").first.hover()
    assert page.locator("img, b").count() == 0


def test_stop_ends_the_generation(page, trained_api):
    page.goto(trained_api.url)
    stats = trained_api.upstream.stats
    before = stats().generated_tokens
    generate(page, " one two" * 9, "running", max_tokens=2000)
    expect(page.locator("#output")).not_to_be_empty()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#status")).to_have_text("stopped")
    expect(page.get_by_role("button", name="Generate")).to_be_enabled()
    trained_api.upstream.wait_until_idle()
    assert stats().generated_tokens - before < 2000


@pytest.mark.skipif(not shutil.which("curl"), reason="no curl on PATH")
def test_the_key_soft_prompts_and_copy_as_curl(page, api):
    prompt = """it's "$HOME" `id` \\ é\nnext"""
    with serving(api.upstream, api_key="sesame") as server:
        page.goto(server.url)
        generate(page, prompt, "failed")
        expect(page.get_by_role("alert")).to_contain_text("API key")
        page.get_by_label("API key").fill("sesame")
        page.get_by_label("API key").blur()
        page.get_by_label("Soft prompt").select_option("pirate")
        shown = generate(page, prompt, temperature=1, seed=7, max_tokens=8)
        page.get_by_role("button", name="Copy as curl").click()
        expect(page.locator("#curl")).to_be_visible()
        command = page.evaluate("navigator.clipboard.readText()")
        reply = subprocess.check_output(
            command, shell=True, env=os.environ | {"GPTJ_API_KEY": "sesame"}, timeout=PATIENCE
        )
    assert "sesame" not in command
    options = {"seed": 7, "max_tokens": 8, "top_p": 0.95, "soft_prompt": "pirate"}
    assert json.loads(reply)["choices"][0]["text"] == shown == api.choice(prompt, **options)["text"]
