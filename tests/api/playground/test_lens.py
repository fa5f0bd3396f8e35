"""The playground's lens, and its steering vector."""

import json
import math
import re

import pytest
from playwright.sync_api import expect

from tests.support.hooks import hooked, hooked_greedy
from tests.support.http import serving

pytestmark = pytest.mark.slow

PROMPT = "The meaning of life is"
# A canvas turns any form of CSS colour into sRGB bytes.
COLOURS = """cell => ["color", "backgroundColor"].map(part => {
    const canvas = document.createElement("canvas").getContext("2d");
    canvas.fillStyle = getComputedStyle(cell)[part];
    canvas.fillRect(0, 0, 1, 1);
    return [...canvas.getImageData(0, 0, 1, 1).data];
})"""


def open_lens(page, server, prompt=PROMPT):
    page.goto(server.url)
    expect(page.locator("#model")).not_to_contain_text("connecting")
    page.get_by_label("Prompt", exact=True).fill(prompt)
    page.locator("#lens summary").press("Enter")
    return page.get_by_role("grid")


def expect_cells(grid, api, reference, states):
    """Wait until each cell's name begins with transformers' likeliest token for its state."""
    model = reference.model
    best = model.lm_head(model.transformer.ln_f(states)).argmax(-1).flatten().tolist()
    label = api.engine_client.engine.processor.tokenizer.label
    cells = grid.get_by_role("gridcell")
    expect(cells).to_have_count(len(best))
    expect(grid).to_have_attribute("aria-busy", "false")
    names = cells.evaluate_all("all => all.map(cell => cell.ariaLabel)")
    for name, token in zip(names, map(label, best), strict=True):
        is_part = token.startswith("bytes:")
        assert name.startswith("part of a" if is_part else json.dumps(token, ensure_ascii=False))


def luminance(colour):
    red, green, blue = (
        part / 255 / 12.92 if part <= 10 else ((part / 255 + 0.055) / 1.055) ** 2.4
        for part in colour[:3]
    )
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def test_the_lens_is_a_grid_that_the_keyboard_can_cross(page, api, reference, tiny_folder):
    grid = open_lens(page, api)
    expect_cells(grid, api, reference, hooked(tiny_folder, reference.ids(PROMPT))[0])
    assert grid.get_by_role("rowheader").all_text_contents() == ["0", "1", "2"]
    heads = grid.get_by_role("columnheader").all_text_contents()
    assert heads == ["Layer", "The", "·meaning", "·of", "·life", "·is"]
    for key, layer, token in [
        ("Tab", 2, " is"),
        ("ArrowRight", 2, " is"),
        ("ArrowUp", 1, " is"),
        ("Home", 1, "The"),
        ("ArrowLeft", 1, "The"),
        ("Control+End", 2, " is"),
        ("Control+Home", 0, "The"),
        ("ArrowUp", 0, "The"),
        ("PageDown", 2, "The"),
        ("ArrowRight", 2, " meaning"),
        ("Tab", None, None),
        ("Shift+Tab", 2, " meaning"),
    ]:
        page.keyboard.press(key)
        names = grid.locator(":focus").evaluate_all("all => all.map(cell => cell.ariaLabel)")
        places = [name.partition("%, ")[2] for name in names]
        assert places == ([f'at layer {layer} after "{token}"'] if token else []), key

    (lens,) = api.ask("/lens", prompt=PROMPT, layers=[2], positions=[1])["results"]
    shown = page.get_by_role("tooltip").locator("span").all_text_contents()
    assert list(map(json.loads, shown[::2])) == lens["top_tokens"][0][0]
    percents = [100 * math.exp(logprob) for logprob in lens["logprobs"][0][0]]
    assert [float(text[:-1]) for text in shown[1::2]] == pytest.approx(percents, abs=0.01)

    cell = grid.get_by_role("gridcell").first
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        contrasts = []
        for probability in (0, 0.5, 1):
            cell.evaluate("(cell, p) => cell.style.setProperty('--probability', p)", probability)
            darker, lighter = sorted(map(luminance, cell.evaluate(COLOURS)))
            contrasts.append((lighter + 0.05) / (darker + 0.05))
        assert contrasts[0] > contrasts[1] > contrasts[2] > 4.5


def test_the_lens_shows_a_long_prompts_end_as_text(page, api, reference):
    prompt = "<img src=x onerror=fail()><b>" * 5
    ids = reference.ids(prompt)
    grid = open_lens(page, api, prompt)
    expect(page.locator("#lensNote")).to_contain_text(f"last 32 of the prompt's {len(ids)} tokens")
    heads = grid.get_by_role("columnheader").all_text_contents()[1:]
    assert len(heads) == 32 and prompt.endswith("".join(heads).replace("·", " "))
    assert page.locator("img, b").count() == 0
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    page.get_by_label("Prompt", exact=True).fill(" a" * 2049)
    expect(page.locator("#lensNote")).to_have_text(re.compile("^Prompt: 2049 prompt tokens"))
    expect(grid).to_be_hidden()


def test_a_vector_steers_the_text_and_the_lens(page, api, reference, tiny_folder, joy):
    ids, steering = reference.ids(PROMPT), [{"layer": 1, "add": joy, "scale": -2.5}]
    grid = open_lens(page, api)
    expect(page.locator("#strength")).to_be_hidden()
    page.get_by_label("Steering vector").select_option(label="joy (layer 1)")
    page.locator("#strength").fill("-2.5")
    expect_cells(grid, api, reference, hooked(tiny_folder, ids, steering)[0])

    page.reload()
    page.get_by_role("slider", name="Temperature").fill("0")
    page.get_by_label("Most new tokens").fill("3")
    page.get_by_role("button", name="Generate").click()
    expect(page.locator("#status")).to_have_text("token limit")
    wanted = api.ask("/detokenize", tokens=hooked_greedy(tiny_folder, ids, 3, steering))["prompt"]
    assert page.locator("#output").text_content() == wanted != reference.text(PROMPT, 3)


def test_a_server_without_internals_says_so_and_still_lists_its_vectors(page, api):
    with serving(api.engine_client, api_key="sesame") as server:
        grid = open_lens(page, server)
        expect(page.locator("#lensNote")).to_contain_text("needs an API key")
        page.get_by_label("API key").fill("sesame")
        page.get_by_label("API key").blur()
        expect(page.locator("#lensNote")).to_contain_text("internals=true")
        expect(grid).to_be_hidden()
        expect(page.get_by_label("Steering vector")).to_be_visible()
