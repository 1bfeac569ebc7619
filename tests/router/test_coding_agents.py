"""Real Codex CLI and Claude Code, set up as docs/clients.md says, through tool calls that a worker replays."""

import json
import os
import re
import secrets
import select
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from matplotlib.image import imsave

from baton.checkpoint.files import open_checkpoint
from baton.config.engine import ModelChoice
from tests.support.replay import replaying

pytestmark = pytest.mark.full

PACKAGES = "@openai/codex@0.177.3", "@anthropic-ai/claude-code@2.1.358"
PAGE = Path(__file__).parents[2] / "docs" / "clients.md"
KEY, TASK = "a-made-up-key", "Tell me what the note says."


@pytest.fixture(scope="module")
def modules(tmp_path_factory):
    folder = tmp_path_factory.mktemp("npm")
    options = "--ignore-scripts", "--prefer-offline", "--no-audit", "--no-fund"
    subprocess.run(["npm", "install", "--prefix", folder, *options, *PACKAGES], check=True)
    yield folder / "node_modules"
    shutil.rmtree(folder)  # 700 MB


@pytest.fixture(scope="module")
def replay():
    """With the default model's tokenizer, and its template, which has no place for tools."""
    checkpoint = open_checkpoint(ModelChoice.model, weights=False)
    with replaying(checkpoint, "--api-key", KEY, name="local") as replay:
        yield replay
        assert {count for name, count in replay.router.metrics().items() if "request_failure_total" in name} == {0}


class Desk:
    """A home and a project of the agent's own. Whatever it sends to another host arrives at `proxy`."""

    def __init__(self, folder, replay, proxy):
        self.home, self.project, self._replay = folder / "home", folder / "project", replay
        for each in (self.home, self.project, folder / "tmp"):
            each.mkdir()
        self.note = f"note-{secrets.token_hex(4)}"
        (self.project / "note.txt").write_text(self.note)
        imsave(self.project / "dot.png", [[0, 1], [1, 0]])
        self._env = {
            "HOME": str(self.home),
            "TMPDIR": str(folder / "tmp"),
            "PATH": f"{Path(shutil.which('node')).parent}:{os.defpath}",
            "NO_PROXY": "127.0.0.1",
            **dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), f"http://127.0.0.1:{proxy.getsockname()[1]}"),
        }

    def settings(self, heading):
        """The first block of code under a heading of the page."""
        block = re.search(rf"^## {heading}\n.*?^```\w+\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)[1]
        return block.replace("http://127.0.0.1:8000", self._replay.router.url).replace("unused", KEY)

    def run(self, command, env, calls):
        """The model makes the calls in turn, and then repeats the note. Returns the prompts of that conversation."""

        def answer(prompt):
            if (done := len(results(prompt))) < len(calls):
                return f"<tool_call>{json.dumps([{'name': calls[done][0], 'arguments': calls[done][1]}])}</tool_call>"
            return f"It says {re.findall('note-[0-9a-f]{8}', prompt)}."

        with self._replay.answering(answer) as prompts:
            ended = subprocess.run(
                ["node", *command, TASK],
                env=self._env | env,
                cwd=self.project,
                input="",
                stdout=subprocess.PIPE,
                text=True,
                timeout=300,
            )
        assert (ended.returncode, ended.stdout.strip()) == (0, f"It says {[self.note]}."), results(prompts[-1])
        assert len(prompts) == len(calls) + 1
        return prompts


@pytest.fixture
def desk(tmp_path, replay):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        yield Desk(tmp_path, replay, proxy)
        assert not select.select([proxy], [], [], 0)[0], proxy.accept()[0].recv(200)


def results(prompt):
    return re.findall(r"user\nResult of \w+: (.*?)\n\nIf that is enough", prompt, re.DOTALL)


def offered(prompt):
    return {tool["function"]["name"] for tool in json.loads(re.search("<tools>(.*)</tools>", prompt)[1])}


def test_codex(modules, desk, replay):
    (desk.home / ".codex").mkdir()
    (desk.home / ".codex" / "config.toml").write_text(desk.settings("Codex CLI"))
    command = modules / "@openai/codex/bin/codex.js", "exec", "--strict-config", "--skip-git-repo-check"
    calls = [("exec_command", {"cmd": "cat note.txt"}), ("view_image", {"path": "dot.png"}), ("goals__get_goal", {})]
    prompts = desk.run(command, {"LOCAL_API_KEY": KEY}, calls)
    note, image, goal = results(prompts[-1])
    assert desk.note in note
    assert "[input_image omitted" in image
    assert json.loads(goal)["goal"] is None  # Codex finds this tool only by its namespace and its name
    assert offered(prompts[0]) >= {name for name, _ in calls}
    assert replay.router.log.count("hosted tool web_search") == 1


def test_claude_code(modules, desk):
    env = dict(re.findall(r"(\w+)=(\S+)", desk.settings("Claude Code")))
    calls = [("Read", {"file_path": str(desk.project / name)}) for name in ("note.txt", "dot.png")]
    calls += [("ToolSearch", {"query": "select:CronList"}), ("CronList", {})]
    prompts = desk.run((modules / "@anthropic-ai/claude-code/cli-wrapper.cjs", "--print"), env, calls)
    note, image, loaded, jobs = results(prompts[-1])
    assert desk.note in note
    assert "[image omitted" in image
    assert "CronList" in loaded
    assert "No scheduled jobs" in jobs
    assert ["CronList" in offered(prompt) for prompt in prompts] == [False] * 3 + [True] * 2
