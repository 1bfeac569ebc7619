"""Real stores on loopback, each of which can be killed, frozen and brought back at the same address."""

import fcntl
import hashlib
import os
import shutil
import signal
import socket
import sys
import tempfile
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import psutil
import redis
from prometheus_client.parser import text_string_to_metric_families

from baton.core.host.network import reserve_port
from baton.stores import open_store
from baton.stores.interface import Chain
from tests.support.fleet import Process, eventually

MIB = 2**20
SECRET = "open/sesame@1"


def make_chain(name, length, max_value_bytes=4096, namespace="ns"):
    return Chain(namespace, [hashlib.sha256(f"{name}-{i}".encode()).digest() for i in range(length)], max_value_bytes)


def values_of(chain, size=1000):
    return [(block_hash * (size // 32 + 1))[:size] for block_hash in chain.hashes]


def save_all(store, chain, size=1000):
    store.save(chain, range(len(chain.hashes)), values_of(chain, size))


def load_all(store, chain):
    return list(store.load(chain, range(len(chain.hashes))))


class _Backend:
    max_bytes: int

    def open(self):
        return open_store(self.url)

    @contextmanager
    def filled(self):
        """With twice its size of other blocks."""
        store = self.open()
        for _ in range(2 * self.max_bytes // MIB):
            save_all(store, make_chain(os.urandom(8), 16, 2**16, "filler"), 2**16)
        yield


class Folder(_Backend):
    def __init__(self, max_bytes=64 * MIB):
        self.max_bytes, self.path = max_bytes, Path(tempfile.mkdtemp()) / "volume"
        self.url = f"{self.path.as_uri()}?max_size={max_bytes}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        shutil.rmtree(self.path.parent)

    @contextmanager
    def killed(self):
        """A plain file takes the folder's place, so every call fails."""

        def replace_folder():
            with suppress(OSError):  # a writer may make the folder again meanwhile
                shutil.rmtree(self.path, ignore_errors=True)
                self.path.open("x").close()
            return self.path.is_file()

        eventually(replace_folder)
        yield
        self.path.unlink()

    @contextmanager
    def frozen(self):
        """As when another pod freezes while it holds the lock."""
        with (self.path / "baton-blocks/.bytes").open("a") as ledger:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            yield


class _Server(_Backend):
    def __init__(self, *flags, max_bytes=64 * MIB):
        self.flags, self.max_bytes, self.port = flags, max_bytes, reserve_port()

    def __enter__(self):
        self.process = self._start()
        eventually(lambda: self._is_listening() or self.process.popen.poll() is not None)
        assert self.process.popen.poll() is None, self.process.log
        return self

    def __exit__(self, *_):
        self.process.popen.kill()
        self.process.__exit__()

    @property
    def memory(self):
        return psutil.Process(self.process.popen.pid).memory_info().rss

    @contextmanager
    def killed(self):
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()

    @contextmanager
    def frozen(self):
        self.process.popen.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.popen.send_signal(signal.SIGCONT)

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class KVStoreServer(_Server):
    host = "127.0.0.1"

    @property
    def url(self):
        return kvstore_url(self)

    def get(self, path):
        with build_opener(ProxyHandler({})).open(f"http://{self.host}:{self.http_port}{path}") as response:
            return response.read().decode()

    def metric(self, name):
        samples = (each for family in text_string_to_metric_families(self.get("/metrics")) for each in family.samples)
        return next(sample.value for sample in samples if sample.name == f"baton_kvstore_{name}")

    def _start(self):
        self.http_port = reserve_port()
        flags = ["--host", self.host, "--memory-size", self.max_bytes, "--http-port", self.http_port, *self.flags]
        process = Process("kvstore", *flags, env={"BATON_SECRET": SECRET}, port=self.port)
        process.wait_for_log("Ready")
        return process


def kvstore_url(*servers):
    return f"baton://:{SECRET}@" + ",".join(f"127.0.0.1:{server.port}" for server in servers)


def server_program(flavour, name):
    path = Path(sys.prefix, "servers", flavour, "bin", name)
    assert path.exists(), "run `make test`, or scripts/install_servers.py"
    return path


class RedisServer(_Server):
    flavour = "redis"

    @property
    def url(self):
        return f"redis://:{SECRET}@127.0.0.1:{self.port}"

    @property
    def admin(self):
        return redis.Redis("127.0.0.1", self.port, password=SECRET)

    @contextmanager
    def filled(self):
        """With Redis's default policy, which refuses writes and evicts nothing."""
        self.admin.config_set("maxmemory", 1)
        yield
        self.admin.config_set("maxmemory", 0)

    def _start(self):
        program = server_program(self.flavour, f"{self.flavour}-server")
        flags = ["--bind", "127.0.0.1", "--save", "", "--requirepass", SECRET, *self.flags]
        return Process(*flags, command=[program], port=self.port)


class ValkeyServer(RedisServer):
    flavour = "valkey"


class RedisCluster(_Backend):
    def __init__(self, node_flags=lambda index: []):
        self._node_flags = node_flags

    def __enter__(self):
        with ExitStack() as stack:
            folder, bus_ports = stack.enter_context(tempfile.TemporaryDirectory()), [reserve_port() for _ in range(3)]
            self.nodes = []
            for index, bus in enumerate(bus_ports):
                flags = ["--cluster-enabled", "yes", "--cluster-port", bus, "--cluster-config-file", f"{folder}/{bus}"]
                self.nodes.append(stack.enter_context(RedisServer(*flags, *self._node_flags(index))))
            for index, node in enumerate(self.nodes):
                slots = index * 2**14 // 3, (index + 1) * 2**14 // 3 - 1
                node.admin.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
                node.admin.execute_command("CLUSTER", "MEET", "127.0.0.1", self.nodes[0].port, bus_ports[0])
            eventually(lambda: all(node.admin.cluster("info")["cluster_state"] == "ok" for node in self.nodes))
            self.url, self._stack = self.nodes[0].url, stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()


class LMCacheServer(_Server):
    @property
    def url(self):
        return f"lmcache://127.0.0.1:{self.port}"

    def _start(self):
        flags = (
            f"--host 127.0.0.1 --http-host 127.0.0.1 --http-port {reserve_port()} "
            f"--l1-size-gb {self.max_bytes / 2**30} "
            "--no-l1-use-lazy --eviction-policy LRU --supported-transfer-mode engine_driven --disable-observability"
        )
        env = {"LMCACHE_TRACK_USAGE": "false", "DO_NOT_TRACK": "1", "LMCACHE_LOG_LEVEL": "ERROR"}
        program = Path(sys.executable).with_name("lmcache")
        return Process("server", *flags.split(), *self.flags, command=[program], env=env, port=self.port)


BACKENDS = {"file": Folder, "kvstore": KVStoreServer, "redis": RedisServer, "lmcache": LMCacheServer}


def start_backend(request, kind):
    """For a fixture. LMCache's server is the session's."""
    return nullcontext(request.getfixturevalue("lmcache_server")) if kind is LMCacheServer else kind()
