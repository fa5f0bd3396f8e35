import asyncio
import json
import math
import os
import re
import shutil
import subprocess
from contextlib import aclosing, closing, contextmanager

import pytest
from playwright.sync_api import expect

from serve_app.errors import OverloadedError, UnavailableError
from tests.support import adapters, engines, heads
from tests.support.constraints import SCHEMA, fits_schema
from tests.support.http import PATIENCE, LocalEngineClient, Troubled, serving

PROMPT = "The meaning of life is"
NOTHING = "\N{EN DASH}"

pytestmark = pytest.mark.slow


@contextmanager
def serving_folder(folder, **settings):
    engine = engines.load_engine(folder, dtype="float32", kv_cache_tokens=2048, **settings)
    engine_client = LocalEngineClient(engine)
    with closing(engine_client.thread), serving(engine_client) as server:
        yield server


@pytest.fixture(scope="module")
def tuned(tiny_folder, tmp_path_factory):
    """A server with PEFT's adapters, and PEFT's model for each."""
    folder = tmp_path_factory.mktemp("adapters")
    models = adapters.save_kinds(engines.reference(tiny_folder), folder)
    with serving_folder(tiny_folder, adapters=adapters.listed(folder)) as server:
        yield server, models


def generate(page, prompt, status="token limit", **controls):
    page.get_by_label("Prompt", exact=True).fill(prompt)
    for name, value in {"temperature": 0, **controls}.items():
        page.locator(f"[name={name}]").fill(str(value))
    page.get_by_role("button", name="Generate").click()
    expect(page.locator("#status")).to_have_text(status)
    return page.locator("#output").text_content()


def test_tokens_stream_in_shaded_with_their_alternatives(page, trained_api, trained_reference):
    page.goto(trained_api.url)
    expect(page.locator("#model")).to_have_text(trained_api.engine_client.engine.info.name)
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
    stats = trained_api.engine_client.stats
    before = stats().generated_tokens
    generate(page, " one two" * 9, "running", max_tokens=2000)
    expect(page.locator("#output")).not_to_be_empty()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#status")).to_have_text("stopped")
    expect(page.get_by_role("button", name="Generate")).to_be_enabled()
    trained_api.engine_client.wait_until_idle()
    assert stats().generated_tokens - before < 2000


@pytest.mark.skipif(not shutil.which("curl"), reason="no curl on PATH")
def test_the_key_soft_prompts_and_copy_as_curl(page, api):
    prompt = """it's "$HOME" `id` \\ é\nnext"""
    with serving(api.engine_client, api_key="sesame") as server:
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


def run_copied_command(page):
    page.get_by_role("button", name=re.compile("Cop")).click()
    expect(page.locator("#curl")).to_be_visible()
    command = page.locator("#curl").text_content()
    return subprocess.check_output(command, shell=True, timeout=PATIENCE, encoding="utf-8")


def copied_reply(page):
    return json.loads(run_copied_command(page))["choices"][0]


def copied_stream(page):
    events = re.findall(r"^data: (\{.*)", run_copied_command(page), re.MULTILINE)
    choices = [json.loads(event)["choices"][0] for event in events]
    return "".join(one["delta"]["content"] if "delta" in one else one["text"] for one in choices)


def test_a_blank_seed_is_drawn_shown_and_copied(page, api):
    page.goto(api.url)
    texts = []
    for _ in range(2):
        texts.append(generate(page, "a", temperature=1, max_tokens=8))
        seed = int(page.locator("#usedSeed").text_content())
        assert texts[-1] == copied_reply(page)["text"]
        assert texts[-1] == api.choice("a", seed=seed, max_tokens=8, top_p=0.95)["text"]
    assert texts[0] != texts[1]


def test_chat_keeps_the_conversation(page, trained_api):
    page.goto(trained_api.url)
    page.get_by_label("Chat").check()
    expect(page.get_by_label("Prompt", exact=True)).to_be_hidden()
    page.get_by_label("System message").fill("Be <b>brief</b>.")
    for name, value in {"temperature": "0", "max_tokens": "6"}.items():
        page.locator(f"[name={name}]").fill(value)
    messages = [{"role": "system", "content": "Be <b>brief</b>."}]
    for question in ("What is a <img> 😀?", "And a dog?"):
        messages.append({"role": "user", "content": question})
        page.get_by_label("Your message").fill(question)
        page.keyboard.press("Control+Enter")
        body = {"messages": messages, "temperature": 0, "max_tokens": 6}
        messages.append(trained_api.ask("/v1/chat/completions", **body)["choices"][0]["message"])
        expect(page.locator("#transcript > div")).to_have_text([m["content"] for m in messages[1:]])
        expect(page.get_by_role("button", name="Generate")).to_be_enabled()
    assert copied_reply(page)["message"] == messages[-1]
    token = page.locator("#transcript .token").nth(1)
    token.hover()
    assert (
        json.loads(page.locator("#alternatives .chosen span").first.text_content())
        == token.text_content()
    )
    assert page.locator("img, b").count() == 0
    page.reload()
    expect(page.locator("#transcript > div")).to_have_count(4)
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("#transcript")).to_be_empty()


def test_the_schema_box(page, trained_api):
    page.goto(trained_api.url)
    shown = generate(page, "JSON:", "finished", response_format=json.dumps(SCHEMA))
    assert fits_schema(shown)
    for schema, words in [("{", "is not valid JSON"), ('{"items": {"not": {}}}', "at #/items")]:
        assert generate(page, "JSON:", "failed", response_format=schema) == shown
        expect(page.get_by_role("alert")).to_contain_text(f"JSON schema: {words}")


def test_alternatives_by_keyboard_for_newlines_and_parts_of_characters(page, trained_api):
    page.goto(trained_api.url)
    assert generate(page, "😀\n" * 9, max_tokens=7).startswith("😀\n😀")
    box, tokens = page.locator("#alternatives"), page.locator("#output span")
    page.get_by_role("button", name="Copy as curl").focus()
    page.keyboard.press("Tab")
    expect(tokens.first).to_be_focused()
    expect(box.locator(".chosen").first).to_contain_text("part of a character: F0 9F")
    assert "\\x" not in box.text_content()
    page.keyboard.press("ArrowRight")
    expect(box.locator(".chosen")).to_contain_text('"\\n"')
    assert tokens.nth(1).evaluate("token => token.getClientRects()[0].width") > 5
    page.keyboard.press("Escape")
    expect(box).to_be_hidden()


def test_a_wrong_key_a_missing_key_and_a_lost_server_read_differently(page, api):
    alert = page.get_by_role("alert")
    with serving(api.engine_client, api_key="sesame") as server:
        page.goto(server.url)
        generate(page, "a", "failed")
        expect(alert).to_have_text("This server needs an API key.")
        page.get_by_label("API key").fill("barley")
        generate(page, "a", "failed")
        expect(alert).to_have_text("The server does not accept this API key.")
    generate(page, "a", "failed")
    expect(alert).to_contain_text("cannot be reached")


def test_on_a_phone_an_error_is_in_sight_has_the_label_and_spares_the_result(page, api):
    page.set_viewport_size({"width": 375, "height": 600})
    page.goto(api.url)
    shown = generate(page, "a", max_tokens=4)
    page.get_by_label("Most new tokens").fill("5000")
    page.get_by_label("JSON schema").press("Control+Enter")
    expect(page.get_by_role("alert")).to_contain_text("Most new tokens: 1 prompt tokens + 5000")
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
    expect(page.get_by_label("Most new tokens")).to_be_in_viewport(ratio=1)
    assert page.locator("#text").text_content() == "a" + shown


def test_a_429_and_an_error_event(page, api):
    with serving(Troubled(api.engine_client, [OverloadedError("full")])) as server:
        page.goto(server.url)
        generate(page, "a", "failed")
        expect(page.get_by_role("alert")).to_have_text("The server is busy. Try again in 1 s.")
    with serving(Troubled(api.engine_client, [UnavailableError("it is gone")], after=2)) as server:
        page.goto(server.url)
        assert generate(page, "a", "failed", max_tokens=2000)
        expect(page.get_by_role("alert")).to_have_text("it is gone")


def test_a_silent_stream_is_named_and_can_be_stopped(page, api):
    async def silence(requests):
        yield []
        await asyncio.Event().wait()

    engine_client = Troubled(api.engine_client, [])
    engine_client.run = silence
    with serving(engine_client) as server:
        page.goto(server.url)
        generate(page, "a", "waiting for the server")
        page.keyboard.press("Escape")
        expect(page.locator("#status")).to_have_text("stopped")


def test_back_a_reload_and_a_new_key_lose_nothing(page, api):
    def enter_the_key():
        page.get_by_label("API key").fill("secret")
        with page.expect_response("**/v1/models"):
            page.get_by_label("API key").blur()
        expect(page.locator("#model")).to_have_text(api.engine_client.engine.info.name)

    def empty_the_key():
        page.get_by_label("API key").fill("")
        page.get_by_label("API key").blur()

    def go_back():
        page.goto(server.url + "/health")
        page.go_back()

    with serving(api.engine_client, api_key="secret") as server:
        page.goto(server.url)
        enter_the_key()
        page.get_by_label("Prompt", exact=True).fill("mine")
        page.get_by_role("slider", name="Temperature").fill("1.5")
        page.get_by_label("Soft prompt").select_option("pirate")
        for event in (empty_the_key, go_back, page.reload):
            event()
            enter_the_key()
            expect(page.get_by_label("Prompt", exact=True)).to_have_value("mine")
            expect(page.get_by_role("slider", name="Temperature")).to_have_value("1.5")
            expect(page.locator("output").first).to_have_text("1.5")
            expect(page.get_by_label("Soft prompt")).to_have_value("pirate")
    assert "secret" not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")


@pytest.mark.parametrize("width", [375, 1280])
def test_after_a_long_prompt_the_new_text_and_stop_are_in_sight(page, trained_api, width):
    page.set_viewport_size({"width": width, "height": 600})
    page.goto(trained_api.url)
    generate(page, " lighthouse keeper" * 175, "running", max_tokens=1400)
    expect(page.locator(".token").nth(40)).to_be_attached()
    stop = page.get_by_role("button", name="Stop")
    expect(stop).to_be_in_viewport(ratio=1)
    stop.click()
    expect(page.locator("#status")).to_have_text("stopped")
    expect(page.locator(".token").last).to_be_in_viewport()


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def set_options(page, **controls):
    for name, value in controls.items():
        page.locator(f"[name={name}]").fill(str(value))


def press(page, name, status="token limit"):
    button(page, name).click()
    expect(page.locator("#status")).to_have_text(status)


def open_view(page, server, view, **controls):
    page.goto(server.url)
    page.get_by_label(view, exact=True).check()
    set_options(page, **controls)


def send(page, text, status="token limit"):
    page.locator("#prompt:visible, #message:visible").fill(text)
    press(page, "Generate", status)


def turns(page):
    return page.locator("#transcript > div").all_text_contents()


def last_text(page):
    if page.get_by_label("Chat", exact=True).is_checked():
        return turns(page)[-1]
    return page.locator("#output").text_content()


def text_of(choice):
    return choice["message"]["content"] if "message" in choice else choice["text"]


def served_text(server, view, text, **options):
    """What the API gives in one call, with the page's sampling defaults."""
    options = {"temperature": 0.8, "top_p": 0.95, **options}
    if view == "Text":
        return server.choice(text, **options)["text"]
    messages = [{"role": "user", "content": text}]
    return text_of(server.ask("/v1/chat/completions", messages=messages, **options)["choices"][0])


def figures(page):
    return page.locator("dd").all_text_contents()


def stalling_once(engine_client, tokens):
    """Its first stream goes silent once it has given that many tokens."""
    stalling = Troubled(engine_client, [])

    async def run(requests):
        stalling.run, given = engine_client.run, 0
        async with aclosing(engine_client.run(requests)) as batches:
            async for batch in batches:
                yield batch
                given += sum(len(event.token_ids) for event in batch)
                if given >= tokens:
                    break
        await asyncio.Event().wait()

    stalling.run = run
    return stalling


VIEWS = pytest.mark.parametrize("view", ["Text", "Chat"])


def test_an_empty_box_and_enter_in_a_field_replace_nothing(page, api):
    open_view(page, api, "Chat", max_tokens=4)
    send(page, "Hello")
    before, posts = turns(page), []
    page.on("request", lambda request: request.method == "POST" and posts.append(request))
    for empty in ("", " \n"):
        send(page, empty, "failed")
        expect(page.get_by_role("alert")).to_have_text("Type a message first.")
    page.get_by_label("Your message").fill("a draft")
    for view in ("Chat", "Text"):
        page.get_by_label(view, exact=True).check()
        for field in page.locator("#system:visible, aside input").all():
            field.press("Enter")
    page.get_by_label("Chat", exact=True).check()
    assert turns(page) == before
    press(page, "Try again")
    assert len(posts) == 1
    assert turns(page)[0] == before[0]
    assert turns(page)[1:] != before[1:]
    expect(page.get_by_label("Your message")).to_have_value("a draft")
    button(page, "Undo").click()
    assert turns(page) == before


def test_a_removed_turn_is_not_sent_and_a_message_with_no_reply_is_answered(page, api):
    open_view(page, api, "Chat", max_tokens=4, seed=1)
    send(page, "one")
    send(page, "two")
    for place in (3, 0, 0):
        button(page, "Remove this turn").nth(place).click()
    assert turns(page) == ["two"]
    press(page, "Generate")
    assert turns(page) == ["two", served_text(api, "Chat", "two", max_tokens=4, seed=1)]


def test_undo_and_redo_outlast_a_reload(page, api):
    open_view(page, api, "Text", max_tokens=4)
    send(page, "first")
    first_text = page.locator("#text").text_content()
    send(page, "second")
    page.get_by_label("Chat", exact=True).check()
    send(page, "old")
    old, old_figures = turns(page), figures(page)
    press(page, "New chat", NOTHING)
    send(page, "new")
    new = turns(page)
    page.reload()
    for _ in range(2):
        button(page, "Undo").click()
    assert (turns(page), figures(page)) == (old, old_figures)
    for _ in range(2):
        button(page, "Redo").click()
    assert turns(page) == new
    expect(button(page, "Redo")).to_be_disabled()
    page.get_by_label("Text", exact=True).check()
    button(page, "Undo").click()
    assert page.locator("#text").text_content() == first_text


def test_with_storage_nearly_full_the_text_on_the_page_is_what_is_kept(page, api):
    open_view(page, api, "Text", max_tokens=20)
    send(page, "first")
    page.evaluate("""() => {
        for (let size = 2 ** 23; size > 1000; size /= 2) {
            try { sessionStorage.setItem(`filler ${size}`, "x".repeat(size)); } catch {}
        }
    }""")
    set_options(page, max_tokens=15)
    send(page, "second")
    shown = page.locator("#text").text_content()
    page.reload()
    expect(button(page, "Undo")).to_be_disabled()
    assert page.locator("#text").text_content() == shown


@VIEWS
@pytest.mark.parametrize("interruption", ["Stop", "reload"])
def test_an_interrupted_reply_is_copied_as_it_stands_and_continued(
    page, trained_api, view, interruption
):
    with serving(stalling_once(trained_api.engine_client, 5)) as server:
        open_view(page, server, view, max_tokens=40, seed=3)
        send(page, PROMPT, "running")
        expect(page.locator(".token").nth(3)).to_be_attached()
        page.reload() if interruption == "reload" else button(page, "Stop").click()
        expect(page.locator("#status")).to_have_text("stopped")
        begun = last_text(page)
        assert text_of(copied_reply(page)) == begun
        button(page, "Continue").click()
        expect(button(page, "Generate")).to_be_enabled()
        whole = served_text(server, view, PROMPT, max_tokens=40, seed=3)
        assert last_text(page) == whole == text_of(copied_reply(page))
    assert whole.startswith(begun)
    assert len(whole) > len(begun)


def test_text_that_may_begin_a_stop_string_is_neither_lost_nor_doubled(page, trained_api):
    prompt, options = " over and" * 8, {"temperature": 0, "stop": "ver and out"}
    with serving(stalling_once(trained_api.engine_client, 5)) as server:
        open_view(page, server, "Text", max_tokens=40, **options)
        send(page, prompt, "running")
        expect(page.locator(".token").nth(3)).to_be_attached()
        press(page, "Stop", "stopped")
        assert copied_reply(page)["text"] == last_text(page)
        for times in (20, 40):
            press(page, "Continue")
            assert last_text(page) == " over and" * times
        set_options(page, max_tokens=1, stop=" over and")
        send(page, prompt)
        assert last_text(page) == " over"
        press(page, "Continue", "finished")
        assert last_text(page) == "" == copied_reply(page)["text"]
        expect(button(page, "Continue")).to_be_disabled()


def test_a_reply_that_cannot_be_continued_says_why_and_stays(page, api):
    open_view(page, api, "Text", max_tokens=4)
    send(page, "a")
    shown = last_text(page)
    set_options(page, max_tokens=2046)
    press(page, "Continue", "failed")
    expect(page.get_by_role("alert")).to_contain_text("Most new tokens: there is no room")
    assert last_text(page) == shown == copied_reply(page)["text"]


@VIEWS
def test_curl_gives_the_text_on_the_page_whatever_has_happened_since(page, api, view):
    open_view(page, api, view, max_tokens=6)
    expect(button(page, "Copy as curl")).to_be_disabled()
    send(page, "a")
    shown, seed = last_text(page), page.locator("#usedSeed").text_content()

    def be_refused():
        set_options(page, max_tokens=5000)
        send(page, "b", "failed")

    def use_the_other_view():
        page.get_by_label("Chat" if view == "Text" else "Text", exact=True).check()
        set_options(page, max_tokens=2, temperature=1.5)
        send(page, "c")
        page.get_by_label(view, exact=True).check()

    for event in (be_refused, use_the_other_view, page.reload):
        event()
        expect(page.locator("#usedSeed")).to_have_text(seed)
        assert text_of(copied_reply(page)) == last_text(page) == shown


@VIEWS
def test_the_seed_shown_is_the_one_used(page, api, view):
    open_view(page, api, view, max_tokens=6)
    seeds = []
    for typed in (-1, -1, 2**53 + 1):
        set_options(page, seed=typed)
        send(page, "a")
        seeds.append(int(page.locator("#usedSeed").text_content()))
        assert last_text(page) == served_text(api, view, "a", max_tokens=6, seed=seeds[-1])
        button(page, "Undo").click()
    assert len({-1, *seeds}) == 4
    assert seeds[-1] == 2**53 + 1
    set_options(page, seed=1.5)
    send(page, "a", "failed")
    expect(page.get_by_role("alert")).to_contain_text("Seed: must be a whole number")


def test_each_view_has_its_own_figures_error_and_generation(page, api):
    with serving(stalling_once(api.engine_client, 2)) as server:
        open_view(page, server, "Text", max_tokens=1000)
        send(page, "a", "running")
        expect(page.locator("#output")).not_to_be_empty()
        page.get_by_label("Chat", exact=True).check()
        assert set(figures(page)) == {NOTHING}
        expect(button(page, "Stop")).to_be_disabled()
        set_options(page, max_tokens=1)
        send(page, "b")
        send(page, "", "failed")
        in_chat = figures(page)
        page.get_by_label("Text", exact=True).check()
        expect(page.get_by_role("alert")).to_be_hidden()
        press(page, "Stop", "stopped")
        assert int(page.locator("#count").text_content()) > 1
        page.get_by_label("Chat", exact=True).check()
        assert figures(page) == in_chat
        expect(page.get_by_role("alert")).to_have_text("Type a message first.")


def test_a_full_conversation_is_named_and_removing_a_turn_makes_room(page, api):
    open_view(page, api, "Chat", max_tokens=2)
    alert = page.get_by_role("alert")
    send(page, " word" * 2000)
    set_options(page, max_tokens=100)
    send(page, "Hello", "failed")
    expect(alert).to_contain_text("The conversation is nearly full: remove a turn, or lower")
    set_options(page, max_tokens=2)
    send(page, " more" * 50, "failed")
    expect(alert).to_contain_text("The conversation is full: remove a turn")
    button(page, "Remove this turn").first.click()
    expect(alert).to_be_hidden()
    press(page, "Generate")
    assert turns(page)[-2] == " more" * 50


def test_the_focus_is_never_dropped(page, api):
    open_view(page, api, "Text", max_tokens=3)
    button(page, "Generate").press("Enter")
    expect(page.locator("#status")).to_have_text("token limit")
    expect(button(page, "Generate")).to_be_focused()
    page.locator(".token").first.press("Control+Enter")
    expect(page.get_by_label("Prompt", exact=True)).to_be_focused()
    page.get_by_label("Chat", exact=True).check()
    send(page, "Hello")
    expect(page.get_by_label("Your message")).to_be_focused()
    press(page, "Try again")
    expect(button(page, "Try again")).to_be_focused()
    button(page, "Remove this turn").last.press("Enter")
    expect(button(page, "Undo")).to_be_focused()


@VIEWS
def test_a_schema_is_sent_as_typed_and_cut_off_json_is_named_and_finished(page, trained_api, view):
    schema = """{"type": "object", "required": ["2", "1"], "additionalProperties": false,
        "properties": {"2": {"const": 7, "default": 9007199254740993},
                       "1": {"const": "it's, 😀"}}}"""
    open_view(page, trained_api, view, max_tokens=4, stop=",")
    cut_off, unused = page.get_by_text("JSON was cut off"), page.get_by_text("Does not apply")
    expect(unused).to_be_hidden()
    set_options(page, response_format=schema)
    expect(unused).to_be_visible()
    with page.expect_request("**/completions") as sent:
        send(page, "JSON:")
    assert schema in sent.value.post_data
    expect(cut_off).to_be_visible()
    set_options(page, max_tokens=100)
    press(page, "Continue", "finished")
    expect(cut_off).to_be_hidden()
    assert list(json.loads(last_text(page)).items()) == [("2", 7), ("1", "it's, 😀")]
    assert text_of(copied_reply(page)) == last_text(page)


@VIEWS
def test_the_chosen_adapter_holds_in_continue_curl_and_a_reload(page, tuned, view):
    server, _ = tuned
    options = {"max_tokens": 4, "seed": 1}
    open_view(page, server, view, **options)
    page.get_by_label("Adapter").select_option("wide")
    send(page, PROMPT)
    page.reload()
    expect(page.get_by_label("Adapter")).to_have_value("wide")
    press(page, "Continue")
    options["max_tokens"] = 8
    wanted = served_text(server, view, PROMPT, model="wide", **options)
    assert wanted != served_text(server, view, PROMPT, **options)
    assert last_text(page) == wanted == text_of(copied_reply(page))
    expect(page.locator("#usedAdapter")).to_have_text("wide")


def test_continue_changes_to_another_adapter_and_to_none(page, tuned, reference):
    server, models = tuned
    open_view(page, server, "Text", max_tokens=3, temperature=0)
    page.get_by_label("Prompt", exact=True).fill(PROMPT)
    prompt, ids = reference.ids(PROMPT), []
    for name, action in [("narrow", "Generate"), ("wide", "Continue"), (None, "Continue")]:
        page.get_by_label("Adapter").select_option(label=name or "none")
        press(page, action)
        ids += adapters.peft_greedy(models[name], prompt + ids, 3)
        assert last_text(page) == server.ask("/detokenize", tokens=ids)["prompt"]
    assert copied_stream(page) == last_text(page)


def test_an_adapter_that_has_gone_is_refused_and_not_swapped_for_the_base(page, tuned):
    with serving(tuned[0].engine_client, lenient=True) as server:
        open_view(page, server, "Text", max_tokens=2)
        page.get_by_label("Adapter").select_option("wide")
        page.evaluate("sessionStorage.form = sessionStorage.form.replace('wide', 'removed')")
        page.reload()
        expect(page.locator("#adapter :checked")).to_have_text("removed (no longer served)")
        send(page, "a", "failed")
        expect(page.get_by_role("alert")).to_contain_text("Adapter: 'removed'")


def test_a_model_that_cannot_generate_says_what_it_can_do(page, api, tiny_folder, tmp_path):
    heads.classifier(tiny_folder, tmp_path)
    notice = page.get_by_text("cannot generate text")
    with serving_folder(tmp_path) as server:
        for view in ("Text", "Chat"):
            open_view(page, server, view)
            expect(notice).to_contain_text("It can classify at /classify")
            expect(notice).to_be_in_viewport()
            expect(button(page, "Generate")).to_be_disabled()
    page.goto(api.url)
    expect(page.locator("#model")).to_have_text(api.engine_client.engine.info.name)
    expect(notice).to_be_hidden()
    expect(page.get_by_label("Adapter")).to_be_hidden()


def test_a_chat_that_does_not_fit_is_blamed_on_its_largest_part(page, api):
    open_view(page, api, "Chat", max_tokens=2)
    alert = page.get_by_role("alert")
    # The second has fewer characters than the turns before it, and more tokens.
    for too_long in (" word" * 2100, "😀" * 1100, " word" * 9000):
        send(page, too_long, "failed")
        expect(alert).to_have_text(re.compile(r"^Your message is too long: shorten it\. \(.*2048"))
        send(page, " lighthouse" * 250)
    page.get_by_label("System message").fill(" word" * 2100)
    send(page, "Hello", "failed")
    expect(alert).to_have_text(re.compile(r"^The system message is too long"))
    page.get_by_label("System message").fill("")
    set_options(page, max_tokens=5000)
    send(page, "Hello", "failed")
    expect(alert).to_have_text(re.compile(r"^Most new tokens: "))


@VIEWS
def test_continue_after_stop_follows_the_controls_and_is_undone_alone(page, api, reference, view):
    with serving(stalling_once(api.engine_client, 5)) as server:
        open_view(page, server, view, max_tokens=1000, temperature=2, seed=1)
        with page.expect_request("**/completions") as sent:
            send(page, PROMPT, "running")
        expect(page.locator(".token").nth(3)).to_be_attached()
        press(page, "Stop", "stopped")
        begun = last_text(page)
        body = sent.value.post_data_json | {"stream": False, "prompt_logprobs": 0}
        body["max_tokens"] = int(page.locator("#count").text_content())
        reply = server.ask(sent.value.url.removeprefix(server.url), **body)
        (choice,) = reply["choices"]
        scored = reply.get("prompt_logprobs") or choice["prompt_logprobs"]
        first = reference.ids("User" if view == "Chat" else "The")
        ids = first + [int(next(iter(scores))) for scores in scored[1:]] + choice["token_ids"]

        set_options(page, temperature=0, max_tokens=3)
        for count in (3, 6):
            press(page, "Continue")
            whole = choice["token_ids"] + reference.greedy(ids, count)
            assert last_text(page).strip() == api.ask("/detokenize", tokens=whole)["prompt"].strip()
            assert last_text(page) == copied_stream(page)
        button(page, "Undo").click()
        press(page, "Undo", "stopped")
        assert last_text(page) == begun == text_of(copied_reply(page))


def test_a_stop_string_given_to_continue_spares_the_text_before_it(page, trained_api):
    open_view(page, trained_api, "Text", max_tokens=5, temperature=0)
    send(page, " over and" * 8)
    set_options(page, stop=" over")
    press(page, "Continue", "finished")
    assert last_text(page) == " over and" * 3 == copied_stream(page)


def test_continue_refuses_a_schema_that_did_not_begin_the_reply(page, api):
    open_view(page, api, "Text", max_tokens=2)
    send(page, "a")
    shown = last_text(page)
    set_options(page, response_format='{"type": "object"}')
    press(page, "Continue", "failed")
    expect(page.get_by_role("alert")).to_contain_text("JSON schema: did not begin this reply")
    assert last_text(page) == shown


def test_an_empty_prompt_replaces_nothing_and_an_edit_ends_the_error(page, api):
    open_view(page, api, "Text", max_tokens=2)
    alert = page.get_by_role("alert")
    send(page, "a")
    shown = page.locator("#text").text_content()
    for empty in ("", " \n"):
        send(page, empty, "failed")
        expect(alert).to_have_text("Type a prompt first.")
    assert page.locator("#text").text_content() == shown
    page.get_by_label("Prompt", exact=True).fill("b")
    expect(alert).to_be_hidden()
    expect(page.locator("#status")).to_have_text("token limit")

    set_options(page, seed=1.5)
    press(page, "Generate", "failed")
    page.get_by_label("Chat", exact=True).check()
    set_options(page, seed=1)
    page.get_by_label("Text", exact=True).check()
    expect(alert).to_be_hidden()


def test_the_error_of_a_lost_server_goes_when_it_is_back(page, api):
    page.clock.install()
    open_view(page, api, "Text", max_tokens=2)
    page.context.set_offline(True)
    send(page, "a", "failed")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    page.context.set_offline(False)
    page.clock.fast_forward(5000)
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.locator("#model")).to_have_text(api.engine_client.engine.info.name)


def test_on_a_phone_the_key_field_is_in_sight_when_it_is_asked_for(page, api):
    page.set_viewport_size({"width": 375, "height": 600})
    key, alert = page.get_by_label("API key"), page.get_by_role("alert")
    with serving(api.engine_client, api_key="sesame") as server:
        page.goto(server.url)
        expect(key).to_be_in_viewport(ratio=1)
        page.get_by_label("JSON schema").click()
        expect(key).not_to_be_in_viewport()
        press(page, "Generate", "failed")
        expect(key).to_be_focused()
        for part in (key, alert):
            expect(part).to_be_in_viewport(ratio=1)
        key.fill("sesame")
        expect(alert).to_be_hidden()
