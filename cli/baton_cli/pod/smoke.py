"""`helm test`, as `python -m baton_cli.pod.smoke URL`: one request to each model."""

import os
import sys
from typing import Any

from baton.core.errors import BatonError
from baton_cli.client import Client
from baton_cli.config import ERROR_PREFIX
from baton_cli.pod.service import service_client

_PROMPT_TOKENS, _ANSWER_TOKENS = 200, 8


def check(client: Client) -> str:
    fleet = client.get("/fleet")
    if problems := fleet["problems"] + [f"{w['id']}: {w['problem']}" for w in fleet["workers"] if w["problem"]]:
        raise BatonError("; ".join(problems))
    cards = {card["id"]: card for card in client.get("/v1/models")["data"]}
    names = [model["name"] for model in fleet["models"]]
    for name in names:
        try:
            _ask(client, cards[name])
        except BatonError as error:
            raise BatonError(f"{name}: {error}") from error
    return f"{', '.join(names)} answered, with {sum(worker['ready'] for worker in fleet['workers'])} workers ready."


def _ask(client: Client, card: dict[str, Any]) -> None:
    if "generate" in card["tasks"]:
        _complete(client, card)
    elif "embed" in card["tasks"]:
        client.post("/v1/embeddings", {"model": card["id"], "input": "a test"})
    else:
        client.post("/v1/rerank", {"model": card["id"], "query": "a test", "documents": ["a test"]})


def _complete(client: Client, card: dict[str, Any]) -> None:
    """Its prompt is long enough to be handed off."""
    room = (card["max_model_len"] or sys.maxsize) - _ANSWER_TOKENS
    body = {
        "model": card["id"],
        "prompt": list(range(min(_PROMPT_TOKENS, room))),
        "max_tokens": _ANSWER_TOKENS,
        "ignore_eos": True,
        "cache_salt": os.urandom(8).hex(),
        "stream_options": {"include_usage": True},
    }
    *_, last = client.stream("/v1/completions", body)
    if (tokens := last["usage"]["completion_tokens"]) != _ANSWER_TOKENS:
        raise BatonError(f"the answer has {tokens} tokens, not {_ANSWER_TOKENS}.")


if __name__ == "__main__":
    try:
        print(check(service_client(sys.argv[1])))
    except BatonError as error:
        sys.exit(f"{ERROR_PREFIX}{error}")
