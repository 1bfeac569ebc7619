"""`helm test`, as `python -m baton_cli.pod.smoke URL`: one completion, long enough to be handed off."""

import os
import sys

from baton.core.errors import BatonError
from baton_cli.client import Client
from baton_cli.config import ERROR_PREFIX
from baton_cli.pod.service import service_client

_PROMPT_TOKENS, _ANSWER_TOKENS = 200, 8


def check(client: Client) -> str:
    fleet = client.get("/fleet")
    if problems := fleet["problems"] + [f"{w['id']}: {w['problem']}" for w in fleet["workers"] if w["problem"]]:
        raise BatonError("; ".join(problems))
    room = (client.get("/v1/models")["data"][0]["max_model_len"] or sys.maxsize) - _ANSWER_TOKENS
    body = {
        "prompt": list(range(min(_PROMPT_TOKENS, room))),
        "max_tokens": _ANSWER_TOKENS,
        "ignore_eos": True,
        "cache_salt": os.urandom(8).hex(),
        "stream_options": {"include_usage": True},
    }
    *_, last = client.stream("/v1/completions", body)
    if (tokens := last["usage"]["completion_tokens"]) != _ANSWER_TOKENS:
        raise BatonError(f"the answer has {tokens} tokens, not {_ANSWER_TOKENS}.")
    return f"{last['model']} answered, with {sum(worker['ready'] for worker in fleet['workers'])} workers ready."


if __name__ == "__main__":
    try:
        print(check(service_client(sys.argv[1])))
    except BatonError as error:
        sys.exit(f"{ERROR_PREFIX}{error}")
