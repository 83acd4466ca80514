"""The chat page in headless Chromium, against the real router. The browser tests need `chromium` on PATH."""

import re
import shutil
import signal

import pytest
from fake_server import FakeServer, reference_tokenizer
from fake_shard import NOT_FINITE

KEY = "sesame"
END = 2
TEMPLATE = (
    "{# <think></think> #}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def test_the_page_may_load_nothing_from_elsewhere(router):
    response = router.fetch("/ui")
    assert (response.status, response.getheader("Content-Type")) == (200, "text/html; charset=utf-8")
    policy = response.getheader("Content-Security-Policy")
    assert "default-src 'none'" in policy
    assert not re.search(r"unsafe|https?:|\*", policy)
    assert not re.search(r"https?://", response.text)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text(TEMPLATE)
    with FakeServer(api_key=KEY, chat_template=str(template)) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium")
    assert path, "Install Chromium, and put it on PATH."
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=QUIET) as browser:
        yield browser


@pytest.fixture
def expect():
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    return expect


@pytest.fixture
def locked_page(browser, server):
    origin, faults = f"http://127.0.0.1:{server.port}", []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(origin) or faults.append(request.url))
        page.goto(f"{origin}/ui")
        yield page
    assert faults == []


@pytest.fixture
def page(locked_page, expect):
    enter(locked_page, "API key", KEY)
    expect(locked_page.get_by_label("Message")).to_be_focused()
    return locked_page


def enter(page, label, text):
    page.get_by_label(label).fill(text)
    page.keyboard.press("Enter")


def last_prompt(server):
    return reference_tokenizer().decode(list(server.model.admissions[-1].tokens))


@pytest.mark.slow
class TestInBrowser:
    def test_the_key_is_asked_for_until_it_is_right_and_then_kept(self, locked_page, expect):
        expect(locked_page.get_by_label("API key")).to_be_focused()
        enter(locked_page, "API key", "wrong")
        expect(locked_page.get_by_role("alert")).to_have_text("The server refused that key.")
        enter(locked_page, "API key", KEY)
        expect(locked_page.locator("#model")).to_contain_text("SmolLM2")
        locked_page.reload()
        expect(locked_page.locator("#model")).to_contain_text("SmolLM2")

    def test_text_stays_text_and_reasoning_stands_apart(self, page, server, expect):
        text = "<b>bold</b> &amp; <img src=missing.png>\n\ndata: [DONE] 🐟"
        with server.slowly(), server.saying("<think>", "<i>Hmm</i>", "</think>", text, END):
            enter(page, "Message", "<u>Hi</u>")
            expect(page.locator("article")).to_have_attribute("aria-busy", "false")
        shown = [page.locator(part).text_content() for part in (".question", ".reasoning p", ".answer")]
        assert shown == ["<u>Hi</u>", "<i>Hmm</i>", text]
        assert page.locator("article p *").count() == 0
        expect(page.locator(".figures")).to_have_text(
            re.compile(r"^\d+ tokens · [\d.]+ tokens/s · first token in \d+ ms$")
        )

    def test_settings_and_earlier_turns_reach_the_model_until_a_new_chat(self, page, server, expect):
        page.get_by_role("button", name="Settings").click()
        settings = {"System prompt": "Be brief.", "Temperature": "0.5", "Top-k": "7", "Max tokens": "2", "Seed": "9"}
        for label, value in settings.items():
            page.get_by_label(label).fill(value)
        with server.saying("Salmon swim upstream"):
            for number, question in enumerate(["First?", "Second?"]):
                enter(page, "Message", question)
                expect(page.locator("[aria-busy=false] .figures").nth(number)).to_contain_text(
                    re.compile("^2 .*limit$")
                )
            answer = page.locator(".answer").first.text_content()
            assert re.search(rf"(?s)Be brief\..*First\?.*{answer}.*Second\?", last_prompt(server))
            sampling = server.model.admissions[-1].sampling
            assert (sampling.temperature, sampling.top_k, sampling.seed) == (0.5, 7, 9)

            page.get_by_role("button", name="New chat").click()
            enter(page, "Message", "Third?")
            expect(page.locator("[aria-busy=false] .question")).to_have_text(["Third?"])
            assert "First?" not in last_prompt(server)

    @pytest.mark.parametrize("by_key", [True, False])
    def test_an_answer_streams_shows_as_load_and_stops(self, page, server, expect, by_key):
        with server.slowly(0.1), server.saying(" on"):
            enter(page, "Message", "Go")
            expect(page.locator("[aria-busy=true] .answer")).to_contain_text("on on")
            expect(page.locator("#load")).to_contain_text("1 running")
            if by_key:
                page.keyboard.press("Escape")
            else:
                page.get_by_role("button", name="Stop").click()
            expect(page.locator(".figures")).to_contain_text(re.compile("tokens/s.*stopped"))
            server.wait_for_metrics(tgi_batch_current_size=0)

    def test_a_failure_is_shown_and_the_question_given_back(self, page, server, expect):
        with server.saying(NOT_FINITE):
            enter(page, "Message", "Why?")
            expect(page.get_by_role("alert")).to_contain_text("not finite")
        expect(page.get_by_label("Message")).to_have_value("Why?")

    def test_a_failed_message_and_the_text_typed_meanwhile_are_both_kept(self, page, server, expect):
        pending_routes = []
        page.route("**/chat/completions", lambda route: pending_routes.append(route))
        with page.expect_request("**/chat/completions"):
            enter(page, "Message", "First")
        page.keyboard.type("Sec")
        pending_routes[0].abort()
        expect(page.locator("article")).to_have_count(0)
        page.keyboard.type("ond")
        expect(page.get_by_label("Message")).to_have_value("First\n\nSecond")

    def test_a_reload_keeps_the_draft_the_conversation_and_the_settings(self, page, server, expect):
        page.get_by_role("button", name="Settings").click()
        page.get_by_label("System prompt").fill("Be brief.")
        page.get_by_label("Seed").fill("9")
        with server.saying("<think>Hmm</think><b>Yes</b>", END):
            enter(page, "Message", "First?")
            expect(page.locator("article")).to_have_attribute("aria-busy", "false")
            shown_text = page.locator("article").text_content()
            page.get_by_label("Message").fill("Second?")
            page.reload()
            assert page.locator("article").text_content() == shown_text
            page.get_by_label("Message").press("Enter")
            expect(page.locator("[aria-busy=false] .question")).to_have_text(["First?", "Second?"])
        assert re.search(r"(?s)Be brief\..*First\?.*<b>Yes</b>.*Second\?", last_prompt(server))
        assert server.model.admissions[-1].sampling.seed == 9

        page.get_by_role("button", name="New chat").click()
        page.reload()
        expect(page.locator("article")).to_have_count(0)

    def test_a_reload_marks_a_partial_answer_and_returns_an_unanswered_question(self, page, server, expect):
        with server.slowly(0.1), server.saying(" on"):
            enter(page, "Message", "Go")
            expect(page.locator(".answer")).to_contain_text("on on")
            page.reload()
        expect(page.locator(".interrupted .answer")).to_contain_text("on on")
        page.route("**/chat/completions", lambda route: None)
        enter(page, "Message", "Again")
        for _ in range(2):
            page.reload()
            expect(page.get_by_label("Message")).to_have_value("Again")
            expect(page.locator("article")).to_have_count(1)

    def test_leaving_needs_confirmation_if_the_state_exceeds_the_storage_quota(self, page):
        page.get_by_label("Message").click()
        page.evaluate("sessionStorage.setItem('filler', 'a'.repeat(5_200_000))")
        page.get_by_label("Message").fill("word " * 20_000)
        with page.expect_event("dialog") as dialog_info:
            page.close(run_before_unload=True)
        assert dialog_info.value.type == "beforeunload"

    def test_a_double_click_on_send_gives_one_answer(self, page, server, expect):
        page.get_by_label("Message").fill("Hi")
        with server.slowly(0.1), server.saying("One two three", END):
            page.get_by_role("button", name="Send").dblclick(delay=30)
            expect(page.locator("[aria-busy=false] .answer")).to_have_text(["One two three"])

    def test_stopping_before_any_output_leaves_no_empty_turn(self, page, expect):
        page.route("**/chat/completions", lambda route: None)
        enter(page, "Message", "Hi")
        page.get_by_role("button", name="Stop").dblclick(delay=30)
        expect(page.get_by_label("Message")).to_have_value("Hi")
        expect(page.locator("article")).to_have_count(0)

    @pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
    def test_a_stopped_server_interrupts_the_turn_and_a_restart_clears_the_error(self, browser, expect, signal_number):
        with browser.new_page() as page:
            with FakeServer(graceful_termination_timeout=0) as first, first.slowly(0.1), first.saying(" on"):
                page.goto(f"http://127.0.0.1:{first.port}/ui")
                enter(page, "Message", "Go")
                expect(page.locator(".answer")).to_contain_text("on on")
                first.process.send_signal(signal_number)
                expect(page.locator(".figures")).to_contain_text("interrupted")
                expect(page.get_by_role("alert")).to_be_visible()
            with FakeServer(port=first.port, served_model_name="restarted"):
                expect(page.locator("#model")).to_have_text("restarted")
                expect(page.locator("#problem")).to_be_empty()
                expect(page.locator(".figures")).to_contain_text("interrupted")

    def test_it_fits_a_phone_and_follows_the_colour_scheme(self, page, server, expect):
        page.set_viewport_size({"width": 320, "height": 568})
        page.get_by_role("button", name="Settings").click()
        with server.saying("unbroken" * 30, END):
            enter(page, "Message", "w" * 200)
            expect(page.locator("article")).to_have_attribute("aria-busy", "false")
        for part in ("html", "main"):
            assert page.locator(part).evaluate("element => element.scrollWidth <= element.clientWidth")
        expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
        page.emulate_media(color_scheme="dark")
        expect(page.locator("body")).not_to_have_css("background-color", "rgb(255, 255, 255)")
