"""One pod of a worker that spans several: `python -m baton_cli.pod.host SERVICE ROLE FLAG...`.

It runs `baton ROLE` as the host that the pod's name gives. Each further pod holds a connection to the first, and when
one of these ends, the worker drains and all its pods exit. So they stop and restart as a whole, even while they load.
"""

import hmac
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from prometheus_client import start_http_server

from baton.core.host.network import join_address, listen
from baton_cli.pod.container import adapt_to_container
from baton_router.discovery.hosts import host_of

log = logging.getLogger(__name__)

# The first two are the chart's ports for probes and metrics.
_GRPC_PORT, _HTTP_PORT, _LIFELINE_PORT = 50051, 9090, 29500
_WELCOME = b"\1"
_GREETING_SECONDS, _RETRY_SECONDS = 5, 1
# A node that has died in silence is noticed after about half a minute.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}


def run_first(command: Sequence[str], address: str, greeting: bytes, port: int = _LIFELINE_PORT) -> int:
    listener = listen(address, port)
    worker = subprocess.Popen([*command, f"--master-addr={address}"])
    signal.signal(signal.SIGTERM, lambda *_: worker.terminate())

    def hold(line: socket.socket) -> None:
        with line:
            if _welcome(line, greeting):
                _wait_for_end(line)
                log.warning("Another pod of this worker is stopping or has gone")
                worker.terminate()
                threading.Event().wait()  # the other pod must serve on until this one has drained and exited

    def accept() -> None:
        while True:
            threading.Thread(target=hold, args=[listener.accept()[0]], daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return worker.wait()


def run_further(command: Sequence[str], first: str, node_rank: int, greeting: bytes, port: int = _LIFELINE_PORT) -> int:
    line = _join(first, port, greeting)
    flags = [f"--master-addr={line.getpeername()[0]}", f"--node-rank={node_rank}", "--headless"]
    ranks = subprocess.Popen([*command, *flags])
    signal.signal(signal.SIGTERM, lambda *_: line.shutdown(socket.SHUT_WR))

    def hold() -> None:
        _wait_for_end(line)
        log.warning("The first pod of this worker has gone")
        ranks.terminate()

    threading.Thread(target=hold, daemon=True).start()
    return ranks.wait()


def _welcome(line: socket.socket, greeting: bytes) -> bool:
    with suppress(OSError):
        line.settimeout(_GREETING_SECONDS)
        if hmac.compare_digest(line.makefile("rb").read(len(greeting)), greeting):
            line.sendall(_WELCOME)
            return True
    return False


def _join(first: str, port: int, greeting: bytes) -> socket.socket:
    said = None
    while True:
        try:
            with socket.create_connection((first, port), _GREETING_SECONDS) as line:
                line.sendall(greeting)
                if line.recv(1) == _WELCOME:
                    return line.dup()
            problem = "it is of another revision, or has another worker-secret"
        except OSError as error:
            problem = str(error)
        if problem != said:
            log.warning("Waiting for %s: %s", first, said := problem)
        time.sleep(_RETRY_SECONDS)


def _wait_for_end(line: socket.socket) -> None:
    with suppress(OSError):
        line.settimeout(None)
        line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            line.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
        line.recv(1)


def _answer_probes(address: str) -> grpc.Server:
    """A further pod is ready at once, or a rollout would never go on to the first, for which it waits."""
    start_http_server(_HTTP_PORT, address)
    server = grpc.server(ThreadPoolExecutor(1))
    health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
    server.add_insecure_port(join_address(address, _GRPC_PORT))
    server.start()
    return server


def _main(service: str, *words: str) -> int:
    adapt_to_container()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    host, address, command = host_of(os.environ["BATON_WORKER_ID"]), os.environ["POD_IP"], ["baton", *words]
    # During a rollout, pods of two revisions must not make one worker.
    greeting = hmac.digest(os.environb[b"BATON_WORKER_SECRET"], os.environb[b"POD_REVISION"], "sha256")
    if not host.node_rank:
        return run_first(command, address, greeting)
    probes = _answer_probes(address)
    try:
        return run_further(command, f"{host.first}.{service}", host.node_rank, greeting)
    finally:
        probes.stop(grace=None)


if __name__ == "__main__":
    code = _main(*sys.argv[1:])
    sys.exit(code if code >= 0 else 128 - code)
