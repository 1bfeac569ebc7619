"""The page at /, behind a key and a root path, and in front of a worker whose every word is markup."""

import re

import pytest

from tests.support.browser import open_page
from tests.support.fleet import start_router
from tests.support.scripted import scripted_workers

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"


@pytest.fixture(scope="module")
def worker(tiny_checkpoint):
    with scripted_workers(tiny_checkpoint, 1) as [worker]:
        worker.hello.id, worker.hello.model, worker.hello.revision = f"w{MARKUP}", f"m{MARKUP}", "<i>1</i>"
        yield worker


@pytest.fixture(scope="module")
def router(tiny_model, worker):
    flags = ["--api-key", "schlüssel", "--root-path", "/llm", "--served-model-name", worker.hello.model]
    flags += ["--autoscale", "--gpu-budget", 2, "--autoscale-period", 1]
    with start_router(tiny_model, worker.address, flags=flags) as router:
        router.wait_for_log("joined")
        yield router


def test_the_pages_files_need_no_key_and_allow_no_other_host(router):
    def get(path):
        response = router.send(path).getresponse()
        return response.status, response.getheader("Content-Security-Policy"), response.read().decode()

    status, policy, html = get("/")
    assert (status, policy.startswith("default-src 'none';"), "unsafe" in policy) == (200, True, False)
    assert get("/llm") == get("/llm/") == (status, policy, html)
    links = re.findall(r'(?:src|href)="([^"]*)"', html)
    assert links and all(link.startswith("/llm/page/") and get(link)[:2] == (200, policy) for link in links)
    for path in ("/llm/fleet", "/page/__init__.py", "/page/../fleet", "/page/"):
        assert get(path)[0] == 401


@pytest.mark.full
def test_the_page_asks_for_the_key_and_shows_all_text_as_text(router, worker, tiny_tokenizer):
    worker.script = [*tiny_tokenizer.encode(f"a{MARKUP}", 100, add_special_tokens=False), 0]
    with open_page(f"{router.url}/llm") as (page, expect):
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_text("That key is wrong.")).to_be_visible()
        page.get_by_label("API key").fill("schlüssel")
        page.keyboard.press("Enter")
        expect(page.locator("#fleet h2")).to_have_text(f"m{MARKUP}")
        page.reload()
        expect(page.locator(".worker h3")).to_have_text(f"w{MARKUP}")
        expect(page.locator(".worker")).to_contain_text("revision <i>1</i>")
        expect(page.locator(".autoscaler li").first).to_contain_text(
            re.compile(r"\d prefill and \d decode \(\w+\): \w+")
        )

        page.get_by_label("Message").fill(f"q{MARKUP}")
        page.keyboard.press("Enter")
        expect(page.locator(".question")).to_have_text(f"q{MARKUP}")
        expect(page.locator(".answer .text")).to_have_text(f"a{MARKUP}")
        expect(page.locator(".lane")).to_have_text(["router", f"w{MARKUP}"])
        assert page.locator("main img, main i").count() == 0

        worker.paused = True
        page.get_by_label("Message").fill("More")
        page.get_by_role("button", name="Send").click()
        expect(page.locator(".timeline").last).to_contain_text("queue")
        page.get_by_role("button", name="Stop").click()
        router.wait_for_log("status=499")
        assert tiny_tokenizer.decode(worker.submits[-1].token_ids).count(MARKUP) == 2

        router.popen.terminate()
        expect(page.get_by_role("status")).to_have_text("The router does not answer")
