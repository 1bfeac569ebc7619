"""vLLM's command lines, as far as the settings that they come to."""

import json
import random
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from baton.config.engine import ModelChoice
from baton.config.vllm import SHORT_FLAGS, VLLM_FLAGS
from baton_cli.flags.parse import UsageError, parse
from baton_cli.main import app, main

ROOT = Path(__file__).parents[2]
KEY = "hunter2"

# The flags of vLLM's recipes and guides, by what becomes of them.
ROUTERS = """
    --tool-call-parser qwen3_coder --reasoning-parser qwen3 --chat-template chat.jinja --generation-config vllm
    --chat-template-content-format string --default-chat-template-kwargs '{"enable_thinking": true}'
    --default-chat-template-kwargs.reasoning_effort high --default-chat-template-kwargs.thinking true
    --override-generation-config '{"top_k": 7}' --api-key one two --allowed-origins '["*"]' --root-path /llm --seed 3
    --ssl-certfile a.pem --ssl-keyfile b.pem --ssl-ca-certs c.pem --ssl-cert-reqs 1 --ssl-ciphers HIGH"""
WORKERS = """
    --gpu-memory-utilization 0.95 --max-num-batched-tokens 8K --max-model-len 32k --max-num-seqs 8 --dtype half
    --tensor-parallel-size 8 -pp 2 --async-scheduling --enable-prefix-caching --no-enable-prefix-caching --enforce-eager
    --attention-backend FLASHINFER --long-prefill-token-threshold 512 --speculative-config '{"prompt_lookup_max": 3}'
    --speculative-config.method ngram --speculative-config.num_speculative_tokens 1"""
MODELS = """--served-model-name a b --hf-overrides '{"head_dim": 1}' --tokenizer org/other --download-dir /models"""
NO_EFFECT = """
    --enable-auto-tool-choice --trust-remote-code --mm-encoder-tp-mode data --block-size 128
    --moe-backend triton --compilation-config '{"custom_ops": ["all"]}' --swap-space 4
    --enable-chunked-prefill --tokenizer-mode mistral --linear-backend cutlass --config-format mistral
    --mm-processor-cache-type shm --all2all-backend naive --kernel-config.enable_flashinfer_autotune False
    --mamba-ssm-cache-dtype float32 --no-disable-hybrid-kv-cache-manager --no-enable-flashinfer-autotune
    --attention-config.use_trtllm_attention true --distributed-executor-backend mp --mamba-backend triton
    --mamba-cache-mode align --max-cudagraph-capture-size 64 --mm-processor-cache-gb 32 --video-pruning-rate 0.75
    --additional-config '{"a": true}' --dcp-comm-backend a2a --disable-cascade-attn --disable-custom-all-reduce
    --disable-log-requests --enable-mamba-cache-stochastic-rounding
    --mamba-cache-philox-rounds 5 --mamba-ssu-algorithm horizontal --media-io-kwargs '{"video": {"fps": 1}}'
    --mm-encoder-attn-backend TORCH_SDPA --uvicorn-log-level warning --enable-prompt-tokens-details"""
REFUSED = """
    --expert-placement-strategy round_robin --allowed-local-media-path / --enable-sleep-mode
    --data-parallel-hybrid-lb --decode-context-parallel-size 8 --reasoning-parser-plugin a.py --cpu-offload-gb 50
    --reasoning-config '{"reasoning_end_str": ""}' --tool-call-parser-plugin b.py"""


def call(line, **environment):
    return parse(app, shlex.split(line) if isinstance(line, str) else line, environment)


def settings(line, **environment):
    return call(line, **environment).arguments


def problems(line, **environment):
    with pytest.raises(UsageError) as caught:
        call(line, **environment)
    return caught.value.lines[:-1]


def names(line):
    return [word.partition(".")[0] for word in shlex.split(line) if word.startswith("--")]


def with_underscores(line):
    return ["--" + word[2:].replace("-", "_") if word.startswith("--") else word for word in shlex.split(line)]


def test_each_flag_that_baton_has_reaches_its_setting():
    line = f"serve org/model -dp 4 {ROUTERS} {WORKERS} {MODELS}"
    got = call(line)
    assert (got.notes, got) == ([], call(with_underscores(line)))
    model, fleet, http, engine = (got.arguments[name] for name in ("model", "fleet", "http", "engine"))
    others = {"tokenizer": "org/other", "hf_overrides": {"head_dim": 1}, "download_dir": "/models"}
    assert model == ModelChoice("org/model", served_model_name=("a", "b"), **others)
    assert (fleet.prefill, fleet.decode, engine.split.tensor, engine.split.pipeline) == (0, 4, 8, 2)
    assert (engine.max_num_batched_tokens, engine.max_model_len, engine.dtype) == (8192, 32000, "float16")
    assert (engine.async_scheduling, engine.enable_prefix_caching, engine.enforce_eager) == (True, False, True)
    drafts = {"prompt_lookup_max": 3, "method": "ngram", "num_speculative_tokens": 1}
    assert json.loads(engine.speculative_config) == drafts
    assert http.default_chat_template_kwargs == {"enable_thinking": True, "reasoning_effort": "high", "thinking": True}
    assert (http.api_key, http.allowed_origins, http.seed, http.ssl_cert_reqs) == (("one", "two"), ("*",), 3, 1)
    for command in ("prefill", "decode"):
        worker = settings(f"{command} org/model {WORKERS} {MODELS}")
        assert (worker["model"], worker["engine"]) == (model, engine)
    router = settings(f"router org/model --workers a:1 {ROUTERS} {MODELS}")
    assert (router["model"], router["http"]) == (model, http)


@pytest.mark.parametrize("command", ["serve", "prefill", "decode", "router --workers a:1"])
def test_a_tuning_flag_gets_one_line_and_a_missing_feature_its_advice(command):
    plain, tuned = call(f"{command} org/model"), call(with_underscores(f"{command} {NO_EFFECT} org/model"))
    assert tuned.arguments == plain.arguments
    assert [note.partition(" has no effect: ")[0] for note in tuned.notes] == names(NO_EFFECT)
    for name, problem in zip(names(REFUSED), problems(with_underscores(f"{command} {REFUSED}")), strict=True):
        assert problem.startswith(name)
        assert problem.endswith(f"is not supported: {VLLM_FLAGS[name].text}.")


@pytest.mark.parametrize(
    "flags",
    [
        "-cc.pass_config.fuse_rope_kvcache True -cc.use_inductor_graph_partition=True --compilation_config.mode 3",
        "-O3",
        "--no-enable-chunked-prefill",
        "--load_format fastsafetensors",
        "--no-enable-sleep-mode",
        "--cpu-offload-gb 0.0",
        "-dp 1",
    ],
)
def test_other_ways_to_ask_for_nothing(flags):
    got = call(f"decode {flags}")
    assert (len(got.notes), got.arguments) == (1, settings("decode"))


def test_no_flag_is_both_batons_and_only_vllms_and_each_short_flag_stands_for_one():
    commands = ("serve", "decode", "router")
    own = {name for command in commands for each in app[command].assemble_argument_collection() for name in each.names}
    assert not own & VLLM_FLAGS.keys()
    assert set(SHORT_FLAGS.values()) <= own | VLLM_FLAGS.keys()


@pytest.mark.parametrize(
    ("text", "tokens"), [("32k", 32000), ("32K", 32768), ("1.5M", 3 * 2**19), ("auto", None), ("-1", None), ("9", 9)]
)
def test_a_length(text, tokens):
    assert settings(f"decode --max-model-len {text}")["engine"].max_model_len == tokens


@pytest.mark.parametrize(
    ("flags", "model", "keys", "served"),
    [
        ("--api-key k org/m", "org/m", ("k",), ()),
        ("--served-model-name a gpt2", "gpt2", (), ("a",)),
        ("--served-model-name org/a . --api-key k", ".", ("k",), ("org/a",)),
        ("--api-key=k mine", "mine", ("k",), ()),
        ("--trust-remote-code mine --api-key 'k l' '[m]'", "mine", ("k l", "[m]"), ()),
        ("--api-key k l/m --model mine", "mine", ("k", "l/m"), ()),
        ("--api-key k --api-key l --served-model-name a b", ModelChoice.model, ("k", "l"), ("a", "b")),
    ],
)
def test_the_model_may_follow_a_flag_that_takes_several_values(flags, model, keys, served):
    got = settings(f"serve {flags}")
    assert (got["model"].model, got["http"].api_key, got["model"].served_model_name) == (model, keys, served)


def test_vllms_variable_gives_a_key_unless_another_is_given():
    assert settings("serve", VLLM_API_KEY="a b")["http"].api_key == ("a b",)
    assert settings("status", VLLM_API_KEY="a")["remote"].api_key == "a"
    assert settings("serve", VLLM_API_KEY="a", BATON_API_KEY="b")["http"].api_key == ("b",)
    assert settings("serve --api-key c", VLLM_API_KEY="a", BATON_API_KEY="b")["http"].api_key == ("c",)
    assert settings("serve", VLLM_API_KEY="")["http"].api_key == ()


def test_data_parallel_workers_may_have_prefill_workers_beside_them():
    fleet = settings("serve --prefill 1 --data_parallel_size=3")["fleet"]
    assert (fleet.prefill, fleet.decode) == (1, 3)


def test_all_problems_come_at_once_and_none_guesses_at_a_name():
    line = "serve --max-model-length 9 --enable-sleep-mode --dtype int3 --port 70000 --max-num-seqs 0 --threads 0 -dp 2"
    line += " --decode 3 --tool-call-parser xlam --worker-id w --hf-overrides [] --root-path"
    found = problems(line, BATON_SEED="x")
    assert [problem.split()[0] for problem in found] == [
        *("--max-model-length", "--worker-id", "--data-parallel-size", "BATON_SEED:", "--enable-sleep-mode", "--dtype"),
        *("--tool-call-parser", "--hf-overrides", "--root-path", "--port", "--max-num-seqs", "--threads"),
    ]
    assert found[:2] == [
        "--max-model-length is not a flag.",
        "--worker-id is not for this command, but for `baton prefill` or `baton decode`.",
    ]


def test_no_slip_in_a_command_line_prints_a_key(monkeypatch, capsys):
    holders = ["--api-key", "--api_key", "--apikey", "-api-key", "--worker-secret", "--hf-token", "--api-key.a"]
    forms = ["{0} {1}", "{0}={1}", "{0} -{1}", "{0} --{1}", "{0} k {1} {1}", "{0}= {1}", "{0} = {1}", "'{0} {1}'"]
    slips = [form.format(holder, KEY) for holder in holders for form in forms]
    slips += [f"--api-key{KEY}", f"--port '1 --api-key {KEY}'", f"--kv redis://:{KEY}@127.0.0.1:port"]
    slips += [f"--dtype --api-key {KEY}", f"""--hf-overrides '{{"key": "{KEY}"'""", f"--api-key ' {KEY}'"]
    chance = random.Random(0)
    for slip in slips:
        parts = [slip, "--enable-lora", *chance.sample(["org/m", "--port", "--enforce-eager", "--what ever"], 2)]
        chance.shuffle(parts)
        monkeypatch.setattr(sys, "argv", ["baton", "router", *shlex.split(" ".join(parts))])
        with pytest.raises(SystemExit):
            main()
        message = capsys.readouterr().err
        assert message.startswith("baton: error: ")
        assert KEY not in message, parts


CONFIG = """\
model: org/model
served_model_name: [1.10, "b c"]
api-key: 0123
max-model-len: 32K  # a comment
enable-prefix-caching: false
trust-remote-code: true
enable-lora: false
port: 8001
dtype:
speculative-config.method: ngram
hf-overrides:
  rope_scaling: {factor: 4.0, rope_theta: 1e6}
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_config_file_lies_between_the_variables_and_the_flags(tmp_path, encoding, newline):
    (path := tmp_path / "serve.yaml").write_text(CONFIG, encoding, newline=newline)
    line = "serve org/model --served-model-name 1.10 'b c' --api-key 0123 --max-model-len 32768 --threads 1 --port 9"
    line += " --no-enable-prefix-caching --trust-remote-code --no-enable-lora --speculative-config.method ngram"
    line += """ --hf-overrides '{"rope_scaling": {"factor": 4.0, "rope_theta": 1e6}}'"""
    variables = {"BATON_API_KEY": "other", "BATON_THREADS": "1"}
    assert settings(f"serve --port 9 --config {path}", **variables) == settings(line)
    assert settings(f"serve mine --config {path}")["model"].model == "mine"


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (None, "cannot read"),
        (f"api-key: '{KEY}", "is not valid YAML at line 1"),
        ("", "a line for each flag"),
        (f"api-key {KEY}", "a line for each flag"),
        (f"port: 1\n{KEY}:", "line 2 names no flag"),
        ("api-key:", "--api-key needs a value"),
        ("api-key: []", "--api-key needs a value"),
        (f"api-key: {{{KEY}}}", "line 1: --api-key takes plain values"),
        ("config: other.yaml", "cannot name another"),
        ("prot: 1", "--prot is not a flag"),
        ("port: many", "serve.yaml: --port must be a whole number"),
        ("hf-overrides: !!python/object:os.system {}", "is not valid YAML"),
    ],
)
def test_a_wrong_config_file(tmp_path, content, expected):
    if content is not None:
        (tmp_path / "serve.yaml").write_text(content)
    [problem] = problems(["router", "--workers", "a:1", "--config", str(tmp_path / "serve.yaml")])
    assert expected in problem
    assert KEY not in problem


def test_the_page_of_refused_flags_is_current():
    page = runpy.run_path(ROOT / "scripts/vllm_flags_doc.py")["page"]()
    assert page == (ROOT / "docs/vllm-flags.md").read_text(), "run `make docs`"
    refused = page.partition("\n## Refused")[2].partition("\n## No effect")[0]
    assert [f"`{name}`" in refused for name in (*names(REFUSED), "--block-size")] == [*[True] * 9, False]
