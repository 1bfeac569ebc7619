"""TLS between routers and workers. Files are checked here, since gRPC would say only that a connection failed."""

import ssl
from pathlib import Path

import grpc

from baton.checkpoint.files import read_text
from baton.core.errors import BatonError


def server_credentials(cert: str, key: str) -> grpc.ServerCredentials:
    chain, private = (read_text(Path(path)).encode() for path in (cert, key))
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
    except ssl.SSLError as error:
        raise BatonError("--tls-cert and --tls-key must be a PEM certificate and its own unencrypted key.") from error
    return grpc.ssl_server_credentials([(private, chain)])


def channel_credentials(authority: str) -> grpc.ChannelCredentials:
    certificates = read_text(Path(authority))
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=certificates)
    except (ssl.SSLError, ValueError, TypeError) as error:
        raise BatonError(f"--worker-tls-ca must be a file of PEM certificates, and {authority} is not.") from error
    return grpc.ssl_channel_credentials(certificates.encode())
