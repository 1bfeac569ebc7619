"""Images in each API, from the body to the request that a worker gets."""

import asyncio
import base64
import socket
import threading
from contextlib import closing, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from baton.checkpoint.files import open_checkpoint
from baton.config.engine import ModelChoice
from baton.core.errors import InvalidRequest
from baton.text import images
from baton_router.api.routes.chat import ChatBody
from baton_router.api.routes.messages import MessagesBody
from baton_router.api.routes.responses import InputTokensBody, ResponsesBody
from baton_router.api.routes.tokens import CountTokensBody, TokenizeBody
from baton_router.config import RouterConfig
from baton_router.model import ServedModel
from baton_router.preprocessing import fetching
from baton_router.preprocessing.child import ForkServer
from baton_router.preprocessing.pool import FETCHING_AT_ONCE, ProcessPool
from tests.support.images import data_url, file_of, picture, png_of_size, save_vision_model, user
from tests.support.tiny import VOCAB_SIZE

MAX_LEN, IMAGE_TOKEN = 2000, VOCAB_SIZE
FILE, OTHER = file_of(picture(0)), file_of(picture(1))
WRITTEN = f"<|vision_start|>{'<|image_pad|>' * 24}<|vision_end|>"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = save_vision_model(tmp_path_factory.mktemp("vision"), "Qwen3VL")
    return open_checkpoint(ModelChoice(str(folder), limit_mm_per_prompt={"image": 5}), weights=False)


@pytest.fixture(scope="module")
def model(checkpoint):
    return ServedModel("tiny", checkpoint, RouterConfig(allowed_media_domains=("127.0.0.1",)))


def plan(model, body=ChatBody, max_len=MAX_LEN, **given):
    [request] = body.parse(given).plan(model, max_len).requests
    covered = [place for image in request.images for span in image.spans for place in range(*span)]
    assert covered == [place for place, token in enumerate(request.token_ids) if token == IMAGE_TOKEN]
    return request


def text_of(model, request):
    return model.tokenizer.decode(request.token_ids).replace(WRITTEN, "[]")


def by_url(url):
    return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}


def part_in(body, data):
    if body is ChatBody:
        return user(data)["content"][0]
    if body is ResponsesBody:
        return {"type": "input_image", "image_url": data_url(data), "detail": "auto"}
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    return {"type": "image", "source": source}


def results_in(body, files):
    parts = [[part_in(body, data)] for data in files]
    if body is ChatBody:
        return {"messages": [user("go"), *({"role": "tool", "tool_call_id": "1", "content": p} for p in parts)]}
    if body is ResponsesBody:
        return {"input": [user("go"), *({"type": "function_call_output", "call_id": "1", "output": p} for p in parts)]}
    blocks = [{"type": "tool_result", "tool_use_id": "1", "content": each} for each in parts]
    return {"messages": [{"role": "user", "content": blocks}]}


@pytest.mark.parametrize(
    ("body", "field", "counter"),
    [
        (ChatBody, "messages", TokenizeBody),
        (ResponsesBody, "input", InputTokensBody),
        (MessagesBody, "messages", CountTokensBody),
    ],
)
def test_each_api_gives_the_same_prompt_and_counts_it(model, body, field, counter):
    content = [part_in(body, FILE), {"type": "text", "text": "or"}, part_in(body, OTHER), {"type": "text", "text": "?"}]
    given = {field: [{"role": "user", "content": content}]}
    request = plan(model, body, **given)
    assert text_of(model, request) == "<s>user:[]or[]?</s>assistant:"
    assert [(image.data, image.grid) for image in request.images] == [(FILE, (4, 6)), (OTHER, (4, 6))]
    assert request.images[0].digest != request.images[1].digest
    counted = counter.parse(given).answer(model, MAX_LEN)
    assert counted.get("count", counted.get("input_tokens")) == request.prompt_len


@pytest.mark.parametrize("body", [ChatBody, ResponsesBody, MessagesBody])
def test_a_tools_result_keeps_its_newest_sound_images_and_never_ends_the_conversation(model, body):
    files = [file_of(picture(seed)) for seed in range(5)]
    request = plan(model, body, **results_in(body, [*files, FILE[:-40], png_of_size(9000, 9000)]))
    assert [image.data for image in request.images] == files[2:]
    text = text_of(model, request)
    assert (text.count("[]"), text.count("[image omitted: a request may have 5 images")) == (3, 2)
    assert "[image omitted: its file is damaged" in text
    assert "[image omitted: it has over 50000000 pixels]" in text


def test_text_that_spells_an_image_token_stays_text(model):
    spelled = "<|vision_start|><|image_pad|><|vision_end|>"
    request = plan(model, messages=[user(spelled, FILE, spelled)])
    assert text_of(model, request) == f"<s>user:{spelled}[]{spelled}</s>assistant:"
    assert (len(request.images), request.token_ids.count(IMAGE_TOKEN + 1)) == (1, 1)


@pytest.mark.parametrize(
    ("template", "expected", "files"),
    [
        ("{% for m in messages %}{{ m.content }};{% endfor %}", "a[];[]b;", [FILE, OTHER]),
        ("{% for m in messages | reverse %}{{ m.content + ';' }}{% endfor %}", "[]b;a[];", [OTHER, FILE]),
        ("{{ messages[-1].content }}", "[]b", [OTHER]),
    ],
)
def test_a_template_that_knows_no_images_gets_them_in_its_text(checkpoint, template, expected, files):
    model = ServedModel("tiny", checkpoint, RouterConfig(chat_template=template))
    request = plan(model, messages=[user("a", FILE), user(OTHER, "b")])
    assert (text_of(model, request), [image.data for image in request.images]) == (expected, files)


def test_an_image_that_the_template_has_no_place_for_leaves_the_users_turn_as_it_was(checkpoint):
    template = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% elif m.role == 'user' %}"
        "{% for p in m.content %}({{ p.text or '<|vision_start|><|image_pad|><|vision_end|>' }}){% endfor %}"
        "{% endif %};{% endfor %}"
    )
    model = ServedModel("tiny", checkpoint, RouterConfig(chat_template=template))
    request = plan(model, messages=[user("a", FILE), user(OTHER, "b") | {"role": "assistant"}])
    assert (text_of(model, request), [image.data for image in request.images]) == ("(a)([]);[]b;", [FILE, OTHER])


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_keeps_an_image_whole_or_drops_it(model, side):
    messages, kept = [user("the", FILE, "runner", OTHER, "stop")], set()
    whole = plan(model, messages=messages).token_ids
    for count in range(1, len(whole) + 1):
        request = plan(model, messages=messages, truncate_prompt_tokens=count, truncation_side=side)
        length = request.prompt_len
        assert count - 24 < length <= count
        assert request.token_ids == (whole[-length:] if side == "left" else whole[:length])
        assert all(end - start == 24 for image in request.images for start, end in image.spans)
        kept.add(tuple(image.data for image in request.images))
    assert kept == {(), (OTHER if side == "left" else FILE,), (FILE, OTHER)}


def test_automatic_truncation_drops_a_message_with_its_images(model):
    given = {"input": [user(FILE, FILE), user("the runner"), user(OTHER)], "truncation": "auto", "max_output_tokens": 5}
    request = plan(model, ResponsesBody, 75, **given)
    assert [image.data for image in request.images] == [OTHER]
    assert InputTokensBody.parse(given).answer(model, 75)["input_tokens"] == request.prompt_len


@pytest.mark.parametrize(
    ("message", "error"),
    [
        (user(*[FILE] * 6), "has 6 images, and the most is 5"),
        (user(FILE, png_of_size(8000, 7000)), r"messages\[0\].content has an image .*: it has over 50000000 pixels"),
        (user(*[png_of_size(7000, 7000)] * 5), "the request has over 200000000 pixels"),
        (user(FILE, png_of_size(500, 2)), "cannot take one of 500 by 2 pixels"),
        (user(FILE, b"GIF"), "not a JPEG"),
        (by_url("data:image/png,abc"), "data:image/png;base64"),
        (by_url("data:image/png;base64,é"), "data:image/png;base64"),
        (by_url("file:///a.png"), "--allowed-media-domains"),
        (by_url("a.png"), "--allowed-media-domains"),
        (by_url(7), "it has no URL"),
        ({"role": "user", "content": [{"type": "input_image", "file_id": "1"}]}, "keeps no files"),
        ({"role": "user", "content": [{"type": "input_audio"}]}, "takes only text and images"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_is_past_a_limit_is_refused_before_any_image_is_decoded(model, monkeypatch, message, error):
    monkeypatch.delattr(images, "decode")
    with pytest.raises(InvalidRequest, match=error):
        plan(model, messages=[message])


def test_images_that_alone_pass_the_context_are_not_decoded_unless_it_is_to_be_cut(model, monkeypatch):
    messages = [user(FILE, OTHER, "a")]
    assert plan(model, max_len=47, messages=messages, truncate_prompt_tokens=46).images[0].data == OTHER
    monkeypatch.delattr(images, "decode")
    with pytest.raises(InvalidRequest, match="too long: its images alone have 48 tokens"):
        plan(model, max_len=47, messages=messages)


def test_the_files_that_a_request_has_sent_to_workers_are_bounded(model, monkeypatch):
    monkeypatch.setattr("baton_router.api.routes.chat.MAX_IMAGE_BYTES_SENT", 6 * len(FILE))
    beams = {"use_beam_search": True, "n": 2}
    for given in {"n": 6}, beams | {"max_tokens": 3}:
        assert plan(model, messages=[user(FILE)], **given).images
    for given, field in ({"n": 7}, "n"), (beams | {"max_tokens": 4}, "max_tokens"), (beams, "max_tokens"):
        with pytest.raises(InvalidRequest, match=f"lower {field}, or send smaller files"):
            plan(model, messages=[user(FILE)], **given)


def test_the_limits_on_bytes(model, monkeypatch):
    monkeypatch.setattr(images, "MAX_REQUEST_BYTES", len(FILE))
    with pytest.raises(InvalidRequest, match="the request's images have over"):
        plan(model, messages=[user(FILE, FILE)])
    monkeypatch.setattr(images, "MAX_IMAGE_BYTES", len(FILE) - 3)
    with pytest.raises(InvalidRequest, match="it has over 0 MiB"):
        plan(model, messages=[user(FILE)])


@pytest.mark.parametrize(
    ("given", "error"),
    [
        ({"messages": [user(FILE[:-40])]}, "its file is damaged"),
        ({"prompt_logprobs": 1}, "have no logprobs"),
        ({"mm_processor_kwargs": {"max_pixels": 900}}, "mm_processor_kwargs is not supported"),
        ({"max_len": 30}, "maximum context length is 30"),
    ],
)
def test_other_refusals(model, given, error):
    with pytest.raises(InvalidRequest, match=error):
        plan(model, **{"messages": [user(FILE)]} | given)


def test_base64_as_clients_write_it(model):
    plain = base64.b64encode(FILE).decode()
    safe = base64.urlsafe_b64encode(FILE).decode().rstrip("=")
    for content in (base64.encodebytes(FILE).decode(), safe, plain.replace("+", "%2B").replace("=", "%3D")):
        assert plan(model, messages=[by_url(f"DATA:image/jpg;BASE64,{content}")]).images[0].data == FILE


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        name, _, place = self.path[1:].partition("?")
        self.send_response({"to": 302, "loop": 302, "missing": 404}.get(name, 200))
        self.send_header("Location", place or self.path)
        if name == "long":
            self.send_header("Content-Length", str(2**30))
        with suppress(OSError):
            self.flush_headers()
            while name == "drip" and not self.server.is_released.wait(0.02):
                self.wfile.write(b"x")  # into the name of the last header
            self.send_header("Last", "1")
            self.end_headers()
            while name == "endless":
                self.wfile.write(bytes(2**20))
            self.wfile.write(FILE)

    def log_message(self, *_):
        pass


@pytest.fixture
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as server:
        server.asked, server.is_released, server.url = [], threading.Event(), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.is_released.set()
        server.shutdown()


def test_an_image_is_fetched_once_from_an_allowed_host(model, host):
    given = {"input": [user("the runner " * 30), by_url(f"{host.url}/to?/picture")], "truncation": "auto"}
    assert plan(model, ResponsesBody, 70, **given).images[0].data == FILE
    assert host.asked == ["/to?/picture", "/picture"]


def test_no_other_host_is_asked(checkpoint, model, host):
    """The same server, under a name that is not on the list."""
    other = f"localhost:{host.server_port}"
    for url in (f"http://{other}/picture", f"http://127.0.0.1@{other}/picture", f"ftp://127.0.0.1:{host.server_port}/"):
        with pytest.raises(InvalidRequest, match="on a host that --allowed-media-domains lists"):
            plan(model, messages=[by_url(url)])
    with pytest.raises(InvalidRequest, match="on a host that --allowed-media-domains lists"):
        plan(ServedModel("tiny", checkpoint, RouterConfig()), messages=[by_url(f"{host.url}/picture")])
    assert not host.asked
    for place in (f"http://{other}/picture", f"//{other}/picture"):
        with pytest.raises(InvalidRequest, match="redirects to a host that"):
            plan(model, messages=[by_url(f"{host.url}/to?{place}")])
    assert "/picture" not in host.asked


@pytest.mark.parametrize(
    ("path", "error"),
    [
        ("missing", "the status 404"),
        ("loop", "redirects more than 3 times"),
        ("long", "it has over 20 MiB"),
        ("endless", "it has over 20 MiB"),
        ("drip", "took over 0.3 s"),
    ],
)
def test_a_host_that_misbehaves(model, host, monkeypatch, path, error):
    monkeypatch.setattr(fetching, "FETCH_SECONDS", 0.3 if path == "drip" else 60)
    with pytest.raises(InvalidRequest, match=error):
        plan(model, messages=[by_url(f"{host.url}/{path}")])


def test_a_slow_host_holds_up_no_request_that_fetches_nothing(model, host, monkeypatch):
    async def main(processes):
        def start(message):
            return asyncio.create_task(processes.run(partial(plan, model, messages=[message]), 100, MAX_LEN))

        slow = [start(by_url(f"{host.url}/drip")) for _ in range(FETCHING_AT_ONCE + 1)]
        while len(host.asked) < FETCHING_AT_ONCE:
            await asyncio.sleep(0.01)
        assert (await start(user(OTHER))).images[0].data == OTHER
        assert not any(task.done() for task in slow)
        host.is_released.set()
        assert [(await task).images[0].data for task in slow] == [FILE] * len(slow)

    monkeypatch.setattr(fetching, "FETCH_SECONDS", 170)
    with socket.socket() as listener, closing(ForkServer([model], listener)) as forks:
        asyncio.run(main(ProcessPool(forks, at_once=2)))
