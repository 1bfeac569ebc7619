"""How a hook reaches its release's routers."""

import os
import ssl
from urllib.request import HTTPSHandler

from baton_cli.client import Client


def service_client(url: str) -> Client:
    """Like a kubelet's probe it checks no certificate, since the routers' is for their public name."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return Client(url, os.environ.get("BATON_API_KEY"), use_proxy=False, handler=HTTPSHandler(context=context))
