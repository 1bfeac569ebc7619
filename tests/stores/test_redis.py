import subprocess
import traceback

import pytest

from baton.core.host.network import reserve_port
from baton.stores import open_store
from tests.support.stores import (
    SECRET,
    RedisCluster,
    RedisServer,
    load_all,
    make_chain,
    save_all,
    server_program,
    values_of,
)

CHAIN = make_chain("a", 3)
KEYS = [f"baton:{CHAIN.key(index)}" for index in range(3)]
RIGHTS = ["on", ">mine", "~baton:*", "+expire", "+mget", "+set", "+unlink"]


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


def test_blocks_expire_and_a_lookup_renews_them(server):
    save_all(open_store(f"{server.url}?ttl=1000"), CHAIN)
    assert all(0 < server.admin.ttl(key) <= 1000 for key in KEYS)
    open_store(f"{server.url}?ttl=9000").lookup(CHAIN)
    assert all(server.admin.ttl(key) > 1000 for key in KEYS)


def test_a_user_with_few_rights_and_another_database(server):
    server.admin.execute_command("ACL", "SETUSER", "worker", *RIGHTS, "+select")
    store = open_store(f"redis://worker:mine@127.0.0.1:{server.port}/3")
    save_all(store, CHAIN)
    store.delete(CHAIN, [2])
    assert (store.lookup(CHAIN), load_all(store, CHAIN)) == ([True, True, False], values_of(CHAIN)[:2])
    assert list(server.admin.info("keyspace")) == ["db3"]


def test_a_key_of_another_type_is_a_miss_and_is_replaced(server):
    server.admin.rpush(KEYS[0], "item")
    store = server.open()
    assert load_all(store, CHAIN) == []
    save_all(store, CHAIN)
    assert load_all(store, CHAIN) == values_of(CHAIN)


def test_a_full_server_refuses_saves_and_still_serves(server):
    store = server.open()
    save_all(store, CHAIN)
    with server.filled():
        with pytest.raises(OSError, match=r"^command not allowed when used memory"):
            save_all(store, make_chain("b", 1))
        assert (store.lookup(CHAIN), load_all(store, CHAIN)) == ([True] * 3, values_of(CHAIN))


@pytest.mark.parametrize("flags", [["--requirepass", "other"], ["--rename-command", "AUTH", ""]], ids=["wrong", "echo"])
def test_no_error_repeats_the_password(flags):
    with RedisServer(*flags) as server, pytest.raises(OSError, match=r"password|unknown command") as failure:
        server.open().lookup(CHAIN)
    assert SECRET not in "".join(traceback.format_exception(failure.value))


def test_a_cluster_spreads_blocks_over_its_nodes_and_needs_two_more_rights():
    with RedisCluster() as cluster:
        for node in cluster.nodes:
            node.admin.execute_command("ACL", "SETUSER", "worker", *RIGHTS, "+cluster|slots", "+command")
        store, chain = open_store(f"redis://worker:mine@127.0.0.1:{cluster.nodes[0].port}"), make_chain("a", 60)
        save_all(store, chain)
        assert (store.lookup(chain), load_all(store, chain)) == ([True] * 60, values_of(chain))
        assert all(node.admin.dbsize() for node in cluster.nodes)


def certify(folder, name, authority=None):
    """A file with a key and its certificate, for a name like DNS:host or IP:address."""
    path = folder / f"{name.replace(':', '-')}.pem"
    request = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={path.stem}"
    words = [*request.split(), "-addext", f"subjectAltName={name}", "-keyout", path, "-out", path]
    signer = ["-CA", authority, "-CAkey", authority] if authority else []
    subprocess.run([server_program("redis", "openssl"), *words, *signer], check=True, capture_output=True)
    return path


def tls_flags(port, certificate, authority):
    files = ["--tls-cert-file", certificate, "--tls-key-file", certificate, "--tls-ca-cert-file", authority]
    return ["--tls-port", port, *files]


def test_tls_checks_the_servers_certificate_and_name(tmp_path):
    certificate, port = certify(tmp_path, "IP:127.0.0.1"), reserve_port()
    with RedisServer(*tls_flags(port, certificate, certificate)) as server:
        server.process.wait_for_log("Ready to accept connections tls")
        url = f"rediss://:{SECRET}@127.0.0.1:{port}?ssl_certfile={certificate}&ssl_keyfile={certificate}"
        trusting = f"{url}&ssl_ca_certs={certificate}"
        save_all(open_store(trusting), CHAIN)
        assert load_all(open_store(trusting), CHAIN) == values_of(CHAIN)
        for refused in (url, trusting.replace("@127.0.0.1", "@localhost")):
            with pytest.raises(OSError, match="certificate verify failed"):
                open_store(refused).lookup(CHAIN)


def test_a_tls_clusters_nodes_are_checked_against_the_urls_name_or_their_own_address(tmp_path):
    authority, ports = certify(tmp_path, "DNS:authority.invalid"), [reserve_port() for _ in range(3)]
    named, chain = certify(tmp_path, "DNS:localhost", authority), make_chain("a", 60)
    url = f"rediss://:{SECRET}@localhost:{ports[0]}?ssl_ca_certs={authority}&ssl_certfile={named}&ssl_keyfile={named}"
    announcing = ["--tls-cluster", "yes", "--cluster-announce-ip", "127.0.0.1"]
    with RedisCluster(lambda index: [*tls_flags(ports[index], named, authority), *announcing]) as cluster:
        save_all(store := open_store(url), chain)
        assert (store.lookup(chain), load_all(store, chain)) == ([True] * 60, values_of(chain))
        assert all(node.admin.dbsize() for node in cluster.nodes)

        def look_up_with(certificate):
            """Not on the node that the URL names."""
            cluster.nodes[2].admin.config_set("tls-cert-file", str(certificate), "tls-key-file", str(certificate))
            return open_store(url).lookup(chain)

        assert all(look_up_with(certify(tmp_path, "IP:127.0.0.1", authority)))
        with pytest.raises(OSError, match="not valid for 'localhost'"):
            look_up_with(certify(tmp_path, "DNS:other.invalid", authority))
        (tmp_path / "stranger").mkdir()
        with pytest.raises(OSError, match="self-signed certificate"):
            look_up_with(certify(tmp_path / "stranger", "DNS:localhost"))
