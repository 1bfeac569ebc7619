"""A browser chats with the real model while its worker is killed."""

import re

import pytest

from tests.support.browser import open_page
from tests.support.fleet import serve

QUESTION = "Explain how a relay race works, step by step."


@pytest.mark.full
def test_an_answer_finishes_on_the_page_and_its_timeline_shows_the_resume(tmp_path):
    greedy = '{"temperature": 0, "max_new_tokens": 120}'
    with (
        serve("--dtype", "float32", "--decode", 2, "--override-generation-config", greedy) as fleet,
        open_page(f"{fleet.url}/", viewport={"width": 1240, "height": 760}) as (page, expect),
    ):
        assert f"Open {fleet.url}/ in a browser" in fleet.log
        expect(page.get_by_role("status")).to_have_text("3 of 3 workers ready")
        page.get_by_label("Message").fill(QUESTION)
        page.keyboard.press("Enter")
        expect(page.locator(".lane").nth(2)).to_contain_text("decode-")
        expect(page.locator(".answer .text")).to_contain_text(re.compile(r"(\S+\s+){8}"))
        fleet.kill_worker(victim := page.locator(".lane").nth(2).inner_text())
        expect(page.locator(".worker", has_text=victim).locator(".state")).to_have_text("down")
        expect(page.locator(".answer")).to_have_attribute("aria-busy", "false")

        whole = fleet.client.chat.completions.create(model="", messages=[{"role": "user", "content": QUESTION}])
        assert page.locator(".answer .text").text_content() == whole.choices[0].message.content
        [other] = {"decode-0", "decode-1"} - {victim}
        expect(page.locator(".resume")).to_contain_text(f"{victim} died. The answer resumed on {other}.")
        expect(page.locator(".lane")).to_have_text(["router", "prefill-0", victim, other])
        for phase in ("queue", "prefill", "transfer", "decode", "resume"):
            expect(page.locator(f".bar[data-kind={phase}]").first).to_be_visible()
        for width in (1240, 360):
            page.set_viewport_size({"width": width, "height": 760})
            page.screenshot(path=tmp_path / f"{width}.png", full_page=True)
            assert page.evaluate("document.documentElement.scrollWidth") == width
