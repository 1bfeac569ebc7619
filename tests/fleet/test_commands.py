"""`baton chat`, `baton status` and the request that start-up prints, against a live fleet."""

import json
import shlex
import subprocess

import pytest

from tests.support.fleet import BATON, serve


def baton(*args, text=""):
    return subprocess.run([*BATON, *args], input=text, capture_output=True, text=True, check=True)


def test_chat_keeps_the_conversation_and_survives_a_refusal(tiny_model):
    # This template objects to a third turn by quoting the conversation, which shows what was sent.
    template = "{{ raise_exception(messages | map(attribute='role') | join(' ')) if messages[4:] else 'go' }}"
    with serve(tiny_model, "--prefill", 0, "--max-model-len", 20, "--chat-template", template) as fleet:
        url = f"{fleet.url}/v1"
        result = baton("chat", "--url", url, "--system-prompt", "be brief", text="one\n\ntwo\nthree\nfour\n")
    refusal = "The chat template refused messages: system user assistant user assistant user"
    assert result.stderr.splitlines() == [refusal, refusal]
    assert result.stdout.strip()


@pytest.mark.full
def test_chat_makes_room_when_the_context_is_full(tiny_model):
    with serve(tiny_model, "--prefill", 0, "--max-model-len", 60) as fleet:
        result = baton("chat", "--url", fleet.url, text="the runner\n" * 6)
    assert set(result.stderr.splitlines()) == {"(The context is full, so the oldest turn is left out.)"}


def test_status_shows_each_worker(fleet):
    fleet.complete([5] * 40, max_tokens=3, ignore_eos=True)
    rows = [line.split() for line in baton("status", "--url", fleet.address).stdout.splitlines()[-2:]]
    expected = [[name, "ready", str(worker["generated_tokens"])] for name, worker in fleet.workers().items()]
    assert [[row[0], row[1], row[-1]] for row in rows] == expected


def test_the_request_printed_at_start_works(fleet):
    words = shlex.split(fleet.log[fleet.log.index("  curl ") :].partition("\n\n")[0])
    status, reply = fleet.call(words[1].removeprefix(fleet.url), json.loads(words[-1]))
    assert (status, reply["model"]) == (200, "tiny")
