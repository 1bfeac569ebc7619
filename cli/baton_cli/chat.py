"""`baton chat`: a conversation in the terminal."""

import importlib
import sys
from contextlib import suppress

from baton.core.errors import BatonError
from baton.core.host.terminal import printable
from baton_cli.client import Client, Refused

Message = dict[str, str]


def run_chat(client: Client, model_name: str | None, system_prompt: str | None, quick: str | None) -> None:
    model = _choose_model(client, model_name)
    history = [{"role": "system", "content": system_prompt}] if system_prompt else []
    if quick is not None:
        _take_turn(client, model, history, quick)
        return

    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            importlib.import_module("readline")  # gives input() line editing and history
        print(f"Chatting with {printable(model)}. Ctrl-C cuts an answer short, and Ctrl-D leaves.")
    while True:
        try:
            if text := input("\n> " if interactive else "").strip():
                history = _take_turn(client, model, history, text)
        except Refused as error:
            print(printable(str(error)), file=sys.stderr)
        except KeyboardInterrupt:
            if not interactive:
                raise
        except EOFError:
            print(end="\n" if interactive else "")
            return


def _choose_model(client: Client, wanted: str | None) -> str:
    models = client.get("/v1/models")["data"]
    names: list[str] = [each["id"] for each in models if "generate" in each.get("tasks", ["generate"])]
    if not names:
        raise BatonError("this fleet has no model that generates text.")
    if wanted and wanted not in names:
        raise BatonError(printable(f"--model-name must be one of {', '.join(names)}."))
    return wanted or names[0]


def _take_turn(client: Client, model: str, history: list[Message], text: str) -> list[Message]:
    messages, answer = [*history, {"role": "user", "content": text}], ""
    try:
        for event in client.stream("/v1/chat/completions", {"model": model, "messages": messages}):
            piece = event["choices"][0]["delta"].get("content") or ""
            answer += piece
            print(printable(piece), end="", flush=True)
    except KeyboardInterrupt:
        pass
    except Refused as error:
        oldest = next((index for index, message in enumerate(history) if message["role"] == "user"), None)
        if error.code != "context_length_exceeded" or oldest is None:
            raise
        print("(The context is full, so the oldest turn is left out.)", file=sys.stderr)
        return _take_turn(client, model, history[:oldest] + history[oldest + 2 :], text)
    print()
    return [*messages, {"role": "assistant", "content": answer}]
