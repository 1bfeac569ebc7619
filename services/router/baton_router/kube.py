"""The API server of the cluster that this process runs in. Every call blocks."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote

from baton.core.errors import BatonError, first_line

Object = dict[str, Any]

_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_CALL_SECONDS = 5
# A watch whose connection has died in silence is noticed after this long.
_WATCH_SECONDS = 60


class KubeError(BatonError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Kube:
    """It uses the client's transport and plain JSON, since the generated models take seconds to import."""

    def __init__(self, client: Any, namespace: str) -> None:
        self._client, self.namespace = client, namespace

    @classmethod
    def in_this_pod(cls) -> "Kube":
        from kubernetes import client, config

        settings = client.Configuration(retries=0, proxy="")  # HTTPS_PROXY is for the hub, outside the cluster
        try:
            config.load_incluster_config(settings)
            return cls(client.ApiClient(settings), _NAMESPACE_FILE.read_text().strip())
        except (config.ConfigException, OSError) as error:
            raise BatonError(f"Kubernetes can be reached only from a pod with a service account ({error})") from error

    def path(self, version: str, *parts: str) -> str:
        """Of something in this namespace, as in `path("apps/v1", "deployments", name)`."""
        tail = "/".join(quote(part, safe="") for part in (self.namespace, *parts))
        return f"/{'apis' if '/' in version else 'api'}/{version}/namespaces/{tail}"

    def call(self, method: str, path: str, body: Object | None = None, /, **query: str) -> Object:
        with self._request(method, path, body, query, _CALL_SECONDS) as response:
            return dict(json.loads(response.data))

    def watch(self, path: str, **query: str) -> Iterator[dict[str, Object]]:
        """All the objects by name, now and after each change. It ends when the watch does."""
        listing = self.call("GET", path, None, **query)
        objects = {item["metadata"]["name"]: item for item in listing["items"] or ()}
        yield objects
        since = listing["metadata"]["resourceVersion"]
        query |= {"watch": "true", "resourceVersion": since, "timeoutSeconds": str(_WATCH_SECONDS)}
        with self._request("GET", path, None, query, _WATCH_SECONDS + _CALL_SECONDS) as response:
            for event in map(json.loads, response):
                if event["type"] == "ERROR":  # it has expired, and a new listing is the cure
                    return
                name = event["object"]["metadata"]["name"]
                objects = {key: item for key, item in objects.items() if key != name}
                if event["type"] != "DELETED":
                    objects[name] = event["object"]
                yield objects

    @contextmanager
    def _request(self, method: str, path: str, body: Object | None, query: dict[str, str], wait: int) -> Iterator[Any]:
        from kubernetes.client import ApiException
        from kubernetes.config import ConfigException
        from urllib3.exceptions import HTTPError

        headers = {"Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json"}
        try:
            request = self._client.param_serialize(
                method, path, None, list(query.items()), headers, body, auth_settings=["BearerToken"]
            )
            response = self._client.call_api(*request, _request_timeout=(_CALL_SECONDS, wait)).response
            with response:
                if response.status >= HTTPStatus.BAD_REQUEST:
                    raise KubeError(_refusal(response.status, response.data), response.status)
                yield response
        except (ApiException, ConfigException, HTTPError, OSError, ValueError) as error:
            cause = getattr(error, "reason", None) or error
            raise KubeError(f"the API server does not answer ({first_line(Exception(cause))})") from error


def _refusal(status: int, body: bytes) -> str:
    message = f"status {status}"
    with suppress(ValueError, KeyError, TypeError):
        message = json.loads(body)["message"]
    advice = "; check the Role and the RoleBinding of this pod's service account" if status == 403 else ""
    return f"the API server refuses: {message}{advice}"
