"""The page at /. Its files hold nothing of the fleet, so they need no key; the routes that they call do."""

from importlib.resources import files
from pathlib import PurePath
from urllib.parse import quote

from fastapi import FastAPI, Request, Response

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {
    "/" if file.name == "index.html" else f"/page/{file.name}": file
    for file in files(__name__).iterdir()
    if PurePath(file.name).suffix in _TYPES
}
PATHS = frozenset(_FILES)
# With Trusted Types and no policy, a browser refuses to turn any string into markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {"Content-Security-Policy": _POLICY, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}


def add_page(app: FastAPI, root_path: str) -> None:
    texts = {path: file.read_text("utf-8") for path, file in _FILES.items()}
    if root := root_path.strip("/"):  # a relative link would leave the root, if the address lacks its last slash
        texts["/"] = texts["/"].replace('="page/', f'="/{quote(root)}/page/')

    async def serve(request: Request) -> Response:
        path = request.scope["route"].path
        return Response(texts[path], headers=_HEADERS, media_type=_TYPES[PurePath(_FILES[path].name).suffix])

    for path in PATHS:
        app.get(path, include_in_schema=False)(serve)
