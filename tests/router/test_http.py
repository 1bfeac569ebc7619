"""A real router's HTTP: upgrades, long headers, browsers, TLS, keys and names, and requests that cost too much."""

import json
import os
import shutil
import signal
import socket
import ssl
import subprocess
import threading
from contextlib import closing
from functools import partial
from http.client import HTTPResponse, HTTPSConnection
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from baton.core.errors import BatonError
from baton_router.config import RouterConfig
from baton_router.http.protocol import MAX_HEADER_BYTES
from baton_router.http.server import tls_context
from tests.support.fleet import eventually, start_router
from tests.support.scripted import scripted_workers
from tests.support.stores import server_program

COMPLETIONS = "/v1/completions"
KEY = {"Authorization": "Bearer second"}
BODY = b'{"prompt": "Hi", "max_tokens": 3}'
HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nX-Api-Key: first\r\n"
H2C = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABkAAQCAAAAAAIAAAAA\r\n"
SIZED = b"Content-Length: %d\r\n\r\n%b" % (len(BODY), BODY)
CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n" % (len(BODY), BODY)
# Inside Lark, nothing but compiling it shows what this schema costs.
ENDLESS_GRAMMAR = {"prompt": "Hi", "guided_grammar": 'start: %json {"multipleOf": 2147483648}'}


@pytest.fixture(scope="module")
def worker(tiny_checkpoint):
    with scripted_workers(tiny_checkpoint, 1) as [worker]:
        yield worker


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder of pages, and their origin."""
    folder = tmp_path_factory.mktemp("site")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield folder, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def router(tiny_model, worker, site):
    flags = ["--api-key", "first", "second", "--served-model-name", tiny_model, "alias", "--root-path", "/llm"]
    flags += ["--allowed-origins", json.dumps([site[1]]), "--override-generation-config", '{"top_k": 7}']
    with start_router(tiny_model, worker.address, flags=flags) as router:
        router.wait_for_log("joined")
        yield router
        assert "Traceback" not in router.log


@pytest.fixture
def connection(router):
    with socket.create_connection(("127.0.0.1", router.port)) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield connection


def answer(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read())


@pytest.mark.parametrize("piece", [1, 10**6])
@pytest.mark.parametrize("rest", [SIZED, CHUNKED + b"\r\n"], ids=["sized", "chunked"])
def test_an_offer_to_upgrade_is_declined_and_the_body_kept(connection, rest, piece):
    request = HEAD + H2C + rest
    for _ in range(2):
        for start in range(0, len(request), piece):
            connection.sendall(request[start : start + piece])
        status, reply = answer(connection)
        assert (status, reply["usage"]["completion_tokens"]) == (200, 3)


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (HEAD + b"Cookie: %b\r\n" % (b"a" * (MAX_HEADER_BYTES - 200)) + SIZED, 200),
        (b"GET /health HTTP/1.1\r\nX: %b\r\n\r\n" % (b"a" * 40_000_000), 431),
        (b"GET /%b HTTP/1.1\r\n\r\n" % (b"a" * MAX_HEADER_BYTES), 431),
        (HEAD + b"a: b\r\n" * (MAX_HEADER_BYTES // 6) + SIZED, 431),
        (b"CONNECT x:1 HTTP/1.1\r\n\r\n", 400),
        (b"no HTTP at all\r\n\r\n", 400),
    ],
    ids=["just within", "one header", "the path", "many headers", "connect", "garbage"],
)
def test_the_limit_on_headers(connection, request_bytes, status):
    connection.sendall(request_bytes)
    got, reply = answer(connection)
    assert (got, "error" in reply) == (status, status != 200)


def test_trailers_have_that_limit_too(connection):
    with pytest.raises(ConnectionError):
        connection.sendall(HEAD + CHUNKED + b"X: " + b"a" * 40_000_000)


def test_each_key_and_name_works_with_the_root_path_and_without(router, worker, tiny_model):
    for path, key in [(COMPLETIONS, "first"), (f"/llm{COMPLETIONS}", "second")]:
        status, reply = router.call(path, {"prompt": "Hi", "model": "alias"}, {"X-Api-Key": key})
        assert (status, reply["model"], worker.submits[-1].params.top_k) == (200, str(tiny_model), 7)
        assert router.call(path, {"prompt": "Hi"}, {"X-Api-Key": "first second"})[0] == 401
    assert [model["id"] for model in router.call("/v1/models", None, KEY)[1]["data"]] == [str(tiny_model), "alias"]
    assert router.call(COMPLETIONS, {"prompt": "Hi", "model": "third"}, KEY)[0] == 404
    assert router.call("/llm/health")[0] == 200
    assert router.call("/llm/openapi.json", None, KEY)[1]["servers"] == [{"url": "/llm"}]


def test_only_the_listed_origin_may_read_answers(router, site, connection):
    for origin, allowed in [(site[1], site[1]), ("http://elsewhere.example", None)]:
        asks = b"Access-Control-Request-Method: POST\r\nAccess-Control-Request-Headers: authorization\r\n\r\n"
        connection.sendall(b"OPTIONS /v1/completions HTTP/1.1\r\nOrigin: %b\r\n%b" % (origin.encode(), asks))
        (preflight := HTTPResponse(connection)).begin()
        preflight.read()
        streamed = router.send(COMPLETIONS, {"prompt": "Hi", "stream": True}, KEY | {"Origin": origin}).getresponse()
        refused = router.send(COMPLETIONS, {"prompt": "Hi"}, {"Origin": origin}).getresponse()
        assert [each.status for each in (preflight, streamed, refused)] == [200 if allowed else 400, 200, 401]
        assert {each.getheader("Access-Control-Allow-Origin") for each in (preflight, streamed, refused)} == {allowed}
        assert streamed.read().endswith(b"[DONE]\n\n")


def test_a_grammar_that_compiles_for_minutes_is_refused_by_its_field(router):
    status, reply = router.call(COMPLETIONS, ENDLESS_GRAMMAR, KEY)
    assert (status, reply["error"]["param"], reply["error"]["code"]) == (400, "guided_grammar", "invalid_grammar")
    assert router.call(COMPLETIONS, BODY, KEY)[0] == 200


def test_a_hang_up_kills_the_process_that_works_for_it(router):
    assert router.call(COMPLETIONS, BODY, KEY)[0] == 200
    before, hang_ups = set(router.forks()), router.metrics().get("baton_request_failure_total 499", 0)
    with closing(router.send(COMPLETIONS, ENDLESS_GRAMMAR, KEY)):
        [working] = eventually(lambda: set(router.forks()) - before)  # its second try gets a new process
        eventually(lambda: working.cpu_times().user > 0.05)  # so it has told the router who it is
        working.suspend()  # so no budget can be what ends it
    eventually(lambda: not working.is_running())
    assert router.metrics()["baton_request_failure_total 499"] == hang_ups + 1


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """With its key in the same file."""
    path = tmp_path_factory.mktemp("tls") / "both.pem"
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = [server_program("redis", "openssl"), *request.split(), "-keyout", path, "-out", path]
    subprocess.run(command, check=True, capture_output=True)
    return str(path)


def test_tls_with_client_certificates_no_cors_by_default_and_a_stop_among_costly_requests(
    tiny_model, worker, certificate
):
    flags = ["--ssl-certfile", certificate, "--ssl-ca-certs", certificate, "--ssl-cert-reqs", 2, "--drain-seconds", 0]
    with start_router(tiny_model, worker.address, flags=flags) as router:
        router.wait_for_log("joined")
        context = ssl.create_default_context(cafile=certificate)

        def send(body):
            client = HTTPSConnection("127.0.0.1", router.port, context=context)
            client.request("POST", COMPLETIONS, json.dumps(body), {"Origin": "http://elsewhere.example"})
            return client

        with pytest.raises((ssl.SSLError, ConnectionError)):
            send({"prompt": "Hi"}).getresponse()
        context.load_cert_chain(certificate)
        response = send({"prompt": "Hi", "stream": True}).getresponse()
        assert response.read().endswith(b"[DONE]\n\n")
        assert response.getheader("Access-Control-Allow-Origin") is None

        waiting = [send(ENDLESS_GRAMMAR) for _ in range(20)]
        forks = router.forks()
        router.popen.send_signal(signal.SIGTERM)
        assert router.popen.wait(60) == 0
        eventually(lambda: not any(map(is_alive, forks)))
        assert {client.getresponse().status for client in waiting[-5:]} == {503}
        assert "Traceback" not in router.log


def is_alive(process):
    return process.is_running() and process.status() != "zombie"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"ssl_keyfile": "key.pem"}, "need --ssl-certfile"),
        ({"ssl_certfile": "missing.pem"}, "cannot use --ssl-certfile"),
        ({"ssl_certfile": __file__}, "cannot use --ssl-certfile"),
        ({"ssl_certfile": True, "ssl_cert_reqs": 2}, "needs --ssl-ca-certs"),
        ({"ssl_certfile": True, "ssl_ca_certs": __file__}, "cannot use --ssl-ca-certs"),
        ({"ssl_certfile": True, "ssl_ciphers": "none such"}, "cannot use --ssl-ciphers"),
    ],
)
def test_wrong_tls_settings_are_named(certificate, settings, cause):
    with pytest.raises(BatonError, match=cause):
        tls_context(RouterConfig(**{name: certificate if value is True else value for name, value in settings.items()}))


@pytest.mark.full
def test_a_router_whose_fork_server_is_killed_exits(tiny_model, worker):
    with start_router(tiny_model, worker.address) as router:
        router.forks()[0].kill()
        assert router.popen.wait(60) == 1
        assert "fork server was killed" in router.log


JAVA = """
import java.net.URI;
import java.net.http.*;

class Ask {
    public static void main(String[] args) throws Exception {
        var client = HttpClient.newHttpClient();
        var request = HttpRequest.newBuilder(URI.create(args[0])).header("X-Api-Key", "first")
            .POST(HttpRequest.BodyPublishers.ofString(args[1])).build();
        for (int turn = 0; turn < 2; turn++) {
            System.out.println(client.send(request, HttpResponse.BodyHandlers.ofString()).body());
        }
    }
}
"""


@pytest.mark.full
def test_javas_own_client(router, tmp_path):
    (tmp_path / "Ask.java").write_text(JAVA)
    command = [program("java"), "Ask.java", router.url + COMPLETIONS, BODY]
    lines = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True).stdout.splitlines()
    assert [json.loads(line)["usage"]["completion_tokens"] for line in lines] == [3, 3]


PAGE = """<script>
fetch(%s, {method: "POST", headers: {"Authorization": "Bearer first", "Content-Type": "application/json"},
           body: JSON.stringify({prompt: "Hi", stream: true})})
  .then(async reply => `read ${reply.headers.has("X-Request-Id")} ${(await reply.text()).trim().slice(-6)}`)
  .catch(() => "blocked").then(text => document.documentElement.textContent = text);
</script>"""


@pytest.mark.full
def test_a_browser_on_another_origin(router, site, tmp_path):
    folder, origin = site
    (folder / "index.html").write_text(PAGE % json.dumps(router.url + COMPLETIONS))
    quiet = "--no-first-run --disable-background-networking --disable-component-update --disable-sync --disable-quic"
    command = [program("chromium"), "--headless", "--disable-gpu", *quiet.split(), f"--user-data-dir={tmp_path}"]
    command += ["--no-sandbox"] * (os.geteuid() == 0) + ["--no-proxy-server", "--virtual-time-budget=30000"]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost", "--dump-dom"]
    for url, shown in [(origin, "read true [DONE]"), (origin.replace("127.0.0.1", "localhost"), "blocked")]:
        assert f"<html>{shown}</html>" in subprocess.run([*command, url], capture_output=True, text=True).stdout


def program(name):
    path = shutil.which(name)
    assert path, f"this test needs {name} on the PATH"
    return path
