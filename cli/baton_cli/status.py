"""`baton status`: /fleet as a table."""

import time
from contextlib import suppress

from rich.console import Console, Group
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from baton.core.errors import BatonError
from baton.core.host.terminal import printable
from baton_cli.client import Client

_REFRESH_SECONDS = 0.5
_WANTED = "The autoscaler wants {prefill} prefill and {decode} decode workers ({reason}): {detail}."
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
    counts = (Column(title, justify="right") for title in _COUNTS)
    table = Table(Column("worker", overflow="fold"), "state", *counts, box=None, pad_edge=False)
    fleet = client.get("/fleet")
    for worker in fleet["workers"]:
        state = Text("ready", "green") if worker["ready"] else Text(printable(worker["problem"] or "down"), "red")
        state = Text("leaving", "yellow") if worker.get("leaving") else state
        if worker["role"] != worker.get("first_role", worker["role"]):
            state.append(printable(f" as {worker['role']}"))
        cells = (Text(printable(cell.format_map(worker))) for cell in _COUNTS.values())
        table.add_row(Text(printable(worker["id"] or worker["address"])), state, *cells)
    notes = [Text(printable(problem), "red") for problem in fleet.get("problems", ())]
    if wanted := fleet.get("wanted"):
        notes.append(Text(printable(_WANTED.format_map(wanted | wanted.get("roles", {})))))
    return Group(table, *notes)
