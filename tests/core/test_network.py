from baton.core.host.network import LOOPBACK, listen, reserve_port


def test_a_reserved_port_goes_only_to_whoever_names_it():
    ports = [reserve_port() for _ in range(300)]
    assert len(set(ports)) == len(ports)
    for port in ports:
        with listen(LOOPBACK, 0) as stranger:
            assert stranger.getsockname()[1] not in ports
        assert reserve_port(LOOPBACK, port) == port
