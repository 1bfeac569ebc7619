"""`baton status`: /fleet as a table."""

import time
from contextlib import suppress
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from baton.core.errors import BatonError
from baton.core.host.terminal import printable
from baton_cli.client import Client

_REFRESH_SECONDS = 0.5
_WANTED = "The autoscaler{of} wants {prefill} prefill and {decode} decode workers ({reason}): {detail}."
_COUNTS = {
    "running": "{running}",
    "waiting": "{waiting}",
    "KV blocks": "{kv_blocks_used}/{kv_blocks_total}",
    "prompt\ncomputed": "{prompt_tokens_computed}",
    "prompt\nloaded": "{prompt_tokens_loaded}",
    "generated": "{generated_tokens}",
}


def print_status(client: Client) -> None:
    Console().print(_table(client))


def watch_status(client: Client) -> None:
    with suppress(KeyboardInterrupt), Live(_table(client), auto_refresh=False) as live:
        while True:
            time.sleep(_REFRESH_SECONDS)
            try:
                live.update(_table(client), refresh=True)
            except BatonError as error:  # the router may be restarting
                live.update(Text(printable(str(error))), refresh=True)


def _table(client: Client) -> Group:
    fleet = client.get("/fleet")
    by_model: dict[str, list[dict[str, Any]]] = {}
    for worker in fleet["workers"]:
        by_model.setdefault(_model_of(worker), []).append(worker)
    parts: list[RenderableType] = []
    for model, workers in by_model.items():
        parts += [Text(printable(model), "bold")] * bool(model) + [_workers(workers)]
    parts += [Text(printable(problem), "red") for problem in fleet.get("problems", ())]
    models = fleet.get("models", [fleet])
    for each in models:
        if wanted := each.get("wanted"):
            words = wanted | wanted.get("roles", {}) | {"of": f" of {each['name']}" if len(models) > 1 else ""}
            parts.append(Text(printable(_WANTED.format_map(words))))
    return Group(*parts or [_workers([])])


def _model_of(worker: dict[str, Any]) -> str:
    """A folder has no revision, so the weights tell its versions apart."""
    details = [f"{key} {worker[key][:8]}" for key in ("revision", "weights") if worker.get(key)]
    return ", ".join([worker["model"], *details]) if worker.get("model") else ""


def _workers(workers: list[dict[str, Any]]) -> Table:
    counts = (Column(title, justify="right") for title in _COUNTS)
    table = Table(Column("worker", overflow="fold"), "state", *counts, box=None, pad_edge=False)
    for worker in workers:
        state = Text("ready", "green") if worker["ready"] else Text(printable(worker["problem"] or "down"), "red")
        state = Text("leaving", "yellow") if worker.get("leaving") else state
        if worker["role"] != worker.get("first_role", worker["role"]):
            state.append(printable(f" as {worker['role']}"))
        cells = (Text(printable(cell.format_map(worker))) for cell in _COUNTS.values())
        table.add_row(Text(printable(worker["id"] or worker["address"])), state, *cells)
    return table
