"""`baton bench serve` against servers that lack something, or fail."""

import json
import os
import signal
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from baton.core.errors import BatonError
from baton.core.host.network import reserve_port
from baton_bench.client.server import locate
from baton_bench.client.stream import Reply
from baton_bench.config import ServerConfig
from baton_bench.workload import Item
from tests.support.command import run_command

ANSWER_TOKENS = 6


def event(text, finish=None):
    return f"data: {json.dumps({'choices': [{'delta': {'content': text}, 'finish_reason': finish}]})}\r\n\r\n"


WHOLE = event("") + event("a b c") + event(" d e f", "length") + "data: [DONE]\n\n"


class Handler(BaseHTTPRequestHandler):
    """The test's `answer` gives a status and a body for each request of the run. Probes get `probe`'s."""

    def do_GET(self):
        self.reply(200, json.dumps({"data": [{"id": name} for name in self.server.models]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"]))) | {"path": self.path}
        if self.headers["Authorization"] != self.server.authorization:
            self.reply(401, "")
        elif body["max_tokens"] == ANSWER_TOKENS:
            self.server.bodies.append(body)
            self.reply(*self.server.answer(body))
        else:
            self.reply(*self.server.probe(body))

    def reply(self, status, text):
        self.send_response(status)
        self.send_header("Content-Type", "application/json" if text.startswith("{") else "text/event-stream")
        with suppress(ConnectionError):  # an interrupted run hangs up
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.models, server.bodies, server.authorization = ["$odd_$ [/red]\x1b[2J"], [], None
        server.probe = server.answer = lambda _: (200, WHOLE)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def bench(server, tmp_path):
    def bench(*flags, requests=4):
        sizes = ["--num-prompts", requests, "--random-input-len", 20, "--random-output-len", ANSWER_TOKENS]
        where = ["--base-url", f"127.0.0.1:{server.server_port}/v1", "--output-json", tmp_path / "result.json"]
        run_command("bench", "serve", *sizes, *where, *flags)
        return json.loads((tmp_path / "result.json").read_text())

    return bench


def test_a_server_with_only_chat_few_fields_no_usage_and_long_chunks_is_measured(server, bench):
    def probe(body):
        return (404, "") if "chat" not in body["path"] else (422, "{}") if "ignore_eos" in body else (200, WHOLE)

    server.probe, server.authorization = probe, "Bearer secret"
    result = bench("--api-key", "secret", "--extra-body", '{"top_p": 0.5}')
    assert (result["summary"]["completed"], result["summary"]["output_tokens"]) == (4, 4 * ANSWER_TOKENS)
    for words in ("refuses ignore_eos", "no usage", "3.0 tokens on average", "--tokenizer"):
        assert words in " ".join(result["notes"])
    assert all(len(body["messages"][0]["content"].split()) == 20 and body["top_p"] == 0.5 for body in server.bodies)
    assert "secret" not in json.dumps(result)


@pytest.mark.parametrize("for_ids", [(400, "{}"), (200, 'data: {"usage": {"prompt_tokens": 31}}\n\n' + WHOLE)])
def test_a_server_that_refuses_or_misreads_token_ids_gets_text(server, bench, tiny_model, for_ids):
    server.probe = lambda body: (200, WHOLE) if isinstance(body["prompt"], str) else for_ids
    bench("--tokenizer", tiny_model)
    assert [(len(body["prompt"].split()), body["ignore_eos"]) for body in server.bodies] == [(20, True)] * 4


def test_a_server_that_does_not_stream_is_measured(server, bench):
    whole = {"choices": [{"text": "a b", "finish_reason": "stop"}], "usage": {"completion_tokens": 3}}
    server.answer = lambda _: (200, json.dumps(whole, indent=1))
    notes = " ".join(bench()["notes"])
    assert "came in one piece" in notes
    assert "The answers had 12 tokens, where the workload has 24" in notes


def test_the_loop_is_open(server, bench):
    all_arrived = threading.Barrier(4, timeout=60)
    server.answer = lambda _: (all_arrived.wait(), (200, WHOLE))[1]
    requests = bench("--request-rate", 50, "--burstiness", "inf")["requests"]
    assert [(request["sent"], request["error"]) for request in requests] == [
        (pytest.approx(index / 50), None) for index in range(4)
    ]


@pytest.mark.parametrize("arrivals", [[], ["--request-rate", 100_000]], ids=["at once", "paced"])
def test_max_concurrency_holds_requests_back_and_times_them_from_their_turn(server, bench, arrivals):
    three_arrived = threading.Barrier(3, timeout=60)
    server.answer = lambda _: (200, WHOLE) if three_arrived.wait() else (500, "")
    result = bench("--max-concurrency", 3, *arrivals, requests=9)
    assert (result["max_concurrency"], result["summary"]["completed"], result["summary"]["failed"]) == (3, 6, 3)
    spans = [(request["sent"], request["sent"] + request["e2el"]) for request in result["requests"]]
    assert max(sum(start <= sent < end - 1e-9 for start, end in spans) for sent, _ in spans) == 3
    assert ("held back 6 requests" in " ".join(result["notes"])) == bool(arrivals)


def test_a_sweep_that_is_stopped_keeps_its_trials(server, bench, tmp_path):
    def answer(_):
        if len(server.bodies) == 5:
            os.kill(os.getpid(), signal.SIGTERM)
        return 200, WHOLE

    server.answer = answer
    with pytest.raises(KeyboardInterrupt):
        bench(
            "--sweep",
            "--request-rate",
            10,
            "--plot",
            tmp_path / "plot.svg",
            "--goodput",
            "ttft:1000000",
            "tpot:1000000",
        )
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["kind"], result["interrupted"], result["trials"]) == ("sweep", True, [result["best"]])
    assert "no usage" in " ".join(result["notes"])
    assert "$odd_$ [/red]" in (tmp_path / "plot.svg").read_text()


def test_a_sweep_of_a_server_that_fails_every_request_ends_at_once(server, bench, tmp_path, capsys):
    server.answer = lambda _: (500, "broken")
    with pytest.raises(BatonError, match="every request failed"):
        bench("--sweep", "--plot", tmp_path / "plot.svg")
    assert len(server.bodies) == 4
    assert "4 failed: HTTP 500: broken" in capsys.readouterr().out
    assert json.loads((tmp_path / "result.json").read_text())["best"] is None


def test_each_failure_is_counted_and_shown_as_plain_text(server, bench, tmp_path, capsys):
    answers = [
        (200, WHOLE),
        (429, '{"error": {"message": "full [/b] \\u001b[2J"}}'),
        (200, event("a")),
        (200, event("a") + 'data: {"error": {"message": "worker died"}}\n\ndata: [DONE]\n\n'),
        (200, "data: [1]\n\n"),
    ]
    server.answer = lambda _: answers.pop()
    summary = bench("--plot", tmp_path / "plot.svg", "--goodput", "ttft:1000000", "tpot:1000000", requests=5)["summary"]
    causes = {
        "HTTP 429: full [/b] [2J",
        "the stream ended before the answer did",
        "error in the stream: worker died",
        "the answer is not in OpenAI's format",
    }
    assert (summary["errors"], summary["share_met"]) == (dict.fromkeys(causes, 1), 0.2)
    printed = capsys.readouterr().out
    assert all(f"1 failed: {cause}" in printed for cause in causes)
    assert "\x1b" not in printed
    assert "$odd_$ [/red]" in (tmp_path / "plot.svg").read_text()


def test_ctrl_c_keeps_what_was_measured(server, bench, tmp_path):
    released = threading.Event()

    def answer(_):
        os.kill(os.getpid(), signal.SIGINT)
        released.wait(60)
        return 200, ""

    server.answer = answer
    with pytest.raises((KeyboardInterrupt, SystemExit)):
        bench("--request-rate", 0.001, "--burstiness", "inf")
    released.set()
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["interrupted"]
    assert result["summary"]["errors"] == {"cut off when the run was stopped": 1}
    assert "stopped after 1 of 4 requests" in " ".join(result["notes"])


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({"authorization": "Bearer key"}, [], "--api-key"),
        ({"models": ["a", "b"]}, [], "choose one with --model: a, b"),
        ({"models": []}, [], "lists no model"),
        ({"probe": lambda _: (503, '{"detail": "loading"}')}, [], "HTTP 503: loading"),
        ({}, ["--plot", "/no/such/folder/a.png"], "--plot: cannot write"),
        ({}, ["--plot", "a.bmp"], "must name a .png"),
        ({}, ["--max-concurrency", 0], "--max-concurrency must be"),
        ({}, ["--sweep", "--max-concurrency", 2], "does not go with --max-concurrency"),
        ({}, ["--sweep", "--burst-size", 4], "more requests than one burst"),
        ({}, ["--sweep", "--trial-seconds", "nan"], "--trial-seconds must be"),
        ({}, ["--max-trials", 3], "--max-trials needs --sweep"),
        ({}, ["--extra-body", "[]"], "must be a JSON object"),
        ({}, ["--tokenizer", "/no/such/folder"], "cannot load the tokenizer"),
    ],
)
def test_what_would_spoil_a_run_is_told_before_it(server, bench, changes, flags, message):
    vars(server).update(changes)
    with pytest.raises(BatonError, match=message):
        bench(*flags)
    assert not server.bodies


def test_a_plot_without_matplotlib_is_refused_before_the_run(server, bench, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(BatonError, match="--plot needs matplotlib"):
        bench("--plot", tmp_path / "plot.png")
    assert not server.bodies


def test_no_server():
    with pytest.raises(BatonError, match=r"no server answers at .*Connection refused"):
        run_command("bench", "serve", "--url", f"127.0.0.1:{reserve_port()}")


@pytest.mark.parametrize(
    ("settings", "url"),
    [
        ({"url": "host:1/"}, "http://host:1/v1/completions"),
        ({"url": "https://host/a/v1", "backend": "openai-chat"}, "https://host/a/v1/chat/completions"),
        ({"url": "http://host/v1", "endpoint": "/v1/chat/completions"}, "http://host/v1/chat/completions"),
        ({"url": "http://host/v4/chat/completions"}, "http://host/v4/chat/completions"),
    ],
)
def test_urls(settings, url):
    server = locate(ServerConfig(**settings))
    assert (server.url, server.chat) == (url, "chat" in url)


def test_times_count_from_the_planned_arrival_wherever_the_bytes_are_cut():
    reply = Reply(Item(1.0, 5, 6), late=0.5)
    for now, chunk in (
        (2.0, ": ping\n\n" + event("")),
        (3.0, event("a")),
        (4.0, event("b")),
        (6.0, event("c", "stop")),
    ):
        for byte in chunk.encode():
            reply.feed(bytes([byte]), now)
    reply.close(9.0)
    outcome = reply.outcome(None)
    assert (outcome.ttft, outcome.gaps, outcome.tpot, outcome.e2el, outcome.error) == (2, [1, 2], 1.5, 5, None)
