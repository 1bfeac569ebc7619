"""The commands against a real fleet and a real engine."""

import json
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest

from tests.support.command import run_command
from tests.support.fleet import BATON, eventually, serve

PATIENT = ["--target-ttft", 1000, "--target-tpot", 1000]


@pytest.fixture
def trace(tmp_path):
    """Two prompts that share 64 tokens, and one that is too long."""
    rows = [(0, 80, [0, 1, 2]), (1, 90, [0, 1, 3]), (2, 600, [])]
    keys = "timestamp", "input_length", "hash_ids"
    lines = (json.dumps(dict(zip(keys, row, strict=True)) | {"output_length": 5}) for row in rows)
    (tmp_path / "trace.jsonl").write_text("\n".join(lines))
    return ["--dataset-path", tmp_path / "trace.jsonl", "--trace-block-size", 32]


@pytest.fixture
def bench(tmp_path):
    def bench(*args):
        saved, plot = tmp_path / "result.json", tmp_path / "plot.png"
        run_command("bench", *args, "--output-json", saved, "--plot", plot)
        assert plot.read_bytes().startswith(b"\x89PNG")
        result = json.loads(saved.read_text())
        assert (result["format_version"], result["kind"]) == (1, "sweep" if "--sweep" in args else args[0])
        return result

    return bench


def check_replay(summary):
    assert (summary["completed"], summary["prompt_tokens"], summary["output_tokens"]) == (2, 170, 10)
    assert summary["cached_tokens"] == 64
    ((cause, count),) = summary["errors"].items()
    assert count == 1
    assert "maximum context length is 512" in cause


def test_serve_replays_a_trace_with_its_prefixes_and_never_meets_an_earlier_runs_cache(
    tiny_model, bench, trace, tmp_path
):
    chats = [{"messages": [{"role": "user", "content": text}]} for text in ("", "the runner passes the baton " * 20)]
    (prompts := tmp_path / "chats.json").write_text(json.dumps(chats))
    with serve(tiny_model, "--prefill", 0, "--max-model-len", 512, "--max-num-seqs", 1) as fleet:
        for _ in range(2):
            check_replay(bench("serve", "--url", fleet.url, *trace)["summary"])
            chat = ["--backend", "openai-chat", "--dataset-path", prompts, "--random-output-len", 7]
            summary = (result := bench("serve", "--url", fleet.url, *chat, *PATIENT))["summary"]
            assert "1 of the file's 2 conversations" in result["notes"][0]
            assert (summary["output_tokens"], summary["cached_tokens"], summary["targets_met"]) == (7, 0, True)
        result = bench("serve", "--url", fleet.url, "--sweep", "--max-trials", 2, *SMALL[2:])
        assert [trial["summary"]["completed"] for trial in result["trials"]] == [6, 6]
        assert (result["trials"][0]["rate"], result["trials"][1]) == ("inf", result["best"])


def test_throughput_runs_a_trace_through_an_engine(tiny_model, bench, trace):
    check_replay(bench("throughput", tiny_model, "--max-model-len", 512, "--max-num-seqs", 1, *trace)["summary"])


SMALL = ["--prefill", 0, "--num-prompts", 6, "--random-input-len", 20, "--random-output-len", 4, *PATIENT]


@pytest.mark.parametrize("trials", [2, pytest.param(6, marks=pytest.mark.full)])
def test_tune_prints_flags_and_stops_its_fleets(tiny_model, bench, capsys, trials):
    before, on_sigterm = set(psutil.Process().children(recursive=True)), signal.getsignal(signal.SIGTERM)
    result = bench("tune", tiny_model, "--max-trials", trials, *SMALL)
    assert [trial["summary"]["completed"] for trial in result["trials"]] == [6] * trials
    assert result["trials"][0]["rate"] == "inf"
    assert result["best"]["summary"]["targets_met"]
    assert capsys.readouterr().out.endswith(f"  {result['flags']}\n")
    assert set(psutil.Process().children(recursive=True)) <= before
    assert signal.getsignal(signal.SIGTERM) == on_sigterm


@pytest.mark.full
def test_tune_keeps_its_trials_when_it_is_stopped_between_two(tiny_model, tmp_path, monkeypatch):
    def press_ctrl_c(trial):
        raise KeyboardInterrupt

    monkeypatch.setattr("baton_bench.tune.run._row", press_ctrl_c)
    with suppress(SystemExit, KeyboardInterrupt):
        run_command("bench", "tune", tiny_model, *SMALL, "--output-json", tmp_path / "tune.json")
    result = json.loads((tmp_path / "tune.json").read_text())
    assert (result["interrupted"], len(result["trials"])) == (True, 1)


@pytest.mark.full
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_tune_leaves_no_process_however_it_ends(tiny_model, number):
    with subprocess.Popen([*BATON, "bench", "tune", *map(str, [tiny_model, *SMALL])], stdout=subprocess.PIPE) as tune:
        assert any(b"all at once" in line for line in tune.stdout)
        fleet = psutil.Process(tune.pid).children(recursive=True)
        tune.send_signal(number)
        rest = tune.stdout.read()
    assert len(fleet) >= 3
    assert (b"--max-num-seqs" in rest) == (number == signal.SIGINT)

    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(lambda: all(map(has_ended, fleet)))
