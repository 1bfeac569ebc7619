"""The server's settings: TLS, browsers on other origins, and timeouts."""

import ssl

import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from baton.core.errors import BatonError, first_line
from baton_router.config import RouterConfig
from baton_router.http.gate import Gate, Trace
from baton_router.http.protocol import HttpProtocol

# For the error events of answers that outlast the drain.
_FAREWELL_SECONDS = 3


def create_server(
    app: ASGIApp, config: RouterConfig, tls: ssl.SSLContext | None, trace: Trace | None
) -> uvicorn.Server:
    app = Gate(app, config.api_keys, config.root_path, trace)
    if config.allowed_origins:  # outside the gate, since a preflight has no key and a page must be able to read a 401
        app = CORSMiddleware(
            app,
            allow_origins=config.allowed_origins,
            allow_methods=config.allowed_methods,
            allow_headers=config.allowed_headers,
            allow_credentials=config.allow_credentials,
            expose_headers=("X-Request-Id", "Retry-After"),
        )
    settings = uvicorn.Config(
        app,
        http=HttpProtocol,
        ws="none",
        lifespan="off",
        proxy_headers=False,
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=config.drain_seconds + _FAREWELL_SECONDS,
        # Longer than clients keep an idle connection, or one could be closed just as it is reused.
        timeout_keep_alive=120,
    )
    settings.load()
    settings.ssl = tls
    return uvicorn.Server(settings)


def tls_context(config: RouterConfig) -> ssl.SSLContext | None:
    if not config.ssl_certfile:
        if config.ssl_keyfile or config.ssl_ca_certs or config.ssl_cert_reqs or config.ssl_ciphers:
            raise BatonError("the other --ssl flags need --ssl-certfile.")
        return None
    if config.ssl_cert_reqs and not config.ssl_ca_certs:
        raise BatonError("--ssl-cert-reqs needs --ssl-ca-certs, to check clients' certificates against.")
    context, flags = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), "--ssl-certfile and --ssl-keyfile"
    context.verify_mode = ssl.VerifyMode(config.ssl_cert_reqs)
    try:
        context.load_cert_chain(config.ssl_certfile, config.ssl_keyfile, password="")  # or it would ask at the terminal
        if config.ssl_ca_certs:
            flags = "--ssl-ca-certs"
            context.load_verify_locations(config.ssl_ca_certs)
        if config.ssl_ciphers:
            flags = "--ssl-ciphers"
            context.set_ciphers(config.ssl_ciphers)
    except OSError as error:
        raise BatonError(f"cannot use {flags}: {first_line(error)}") from error
    return context
