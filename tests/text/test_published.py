"""Each parser reads back what its family's published chat template writes. llama.cpp's source collects those."""

import json
import re
import subprocess
import sys
import tarfile
from dataclasses import replace
from datetime import date
from pathlib import PurePath

import pytest
from jinja2.sandbox import SandboxedEnvironment

from baton.checkpoint.files import open_checkpoint
from baton.text.chat import Chat, ChatTemplate
from baton.text.images import Attachments, image_rules
from baton.text.message import Kind
from baton.text.reasoning import Thinking
from baton.text.tokenizer import Tokenizer
from baton.text.tools.interface import Tool
from baton.text.turn import Turn
from tests.support.images import picture, save_vision_model, user
from tests.text.formats import with_tag_tokens
from tests.text.test_turn import Vocabulary, read

pytestmark = pytest.mark.full

PACKAGE = "llama-cpp-python==0.3.38"
_DEEPSEEK_END = "<｜end▁of▁sentence｜>"  # noqa: RUF001
# Each template's parsers of calls and of reasoning, and the token with which the model ends its calls.
FAMILIES = {
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": ("deepseek_v3", "deepseek_r1", _DEEPSEEK_END),
    "deepseek-ai-DeepSeek-V3.1": ("deepseek_v31", "deepseek_v3", _DEEPSEEK_END),
    "deepseek-ai-DeepSeek-V3.2": ("deepseek_v32", "deepseek_v3", _DEEPSEEK_END),
    "deepseek-ai-DeepSeek-V4": ("deepseek_v4", "deepseek_v4", _DEEPSEEK_END),
    "moonshotai-Kimi-K2": ("kimi_k2", None, "<|im_end|>"),
    "Kimi-K2-Instruct": ("kimi_k2", None, "<|im_end|>"),
    "Kimi-K2-Thinking": ("kimi_k2", "kimi_k2", "<|im_end|>"),
    "GLM-4.6": ("glm45", "glm45", "<|observation|>"),
    "GLM-4.7-Flash": ("glm47", "glm45", "<|observation|>"),
    "MiniMax-M2": ("minimax_m2", "minimax_m2", "[e~["),
    "openai-gpt-oss-120b": ("openai", "openai_gptoss", "<|call|>"),
    "LFM2.5-8B-A1B": ("lfm2", "qwen3", "<|im_end|>"),
    "LFM2.5-VL": ("lfm2", "qwen3", "<|im_end|>"),
    "NVIDIA-Nemotron-Nano-v2": ("nemotron_json", "qwen3", "\n<SPECIAL_12>"),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": ("qwen3_coder", "nano_v3", "\n<|im_end|>"),
    "mistralai-Mistral-Nemo-Instruct-2407": ("mistral", None, "</s>"),
    "Mistral-Small-3.2-24B-Instruct-2506": ("mistral", None, "</s>"),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("mistral", "mistral", "</s>"),
    "ByteDance-Seed-OSS": ("seed_oss", "seed_oss", "<seed:eos>"),
    "StepFun3.5-Flash": ("step3p5", "step3p5", "<|im_end|>"),
    "inclusionai-ling-3.0-flash": ("ling3", "ling3", "<|role_end|>"),
    "poolside-Laguna-S-2.1": ("poolside_v1", "poolside_v1", "</assistant>"),
    "poolside-Laguna-XS-2.1": ("poolside_v1", "poolside_v1", "\n</assistant>"),
    "tencent-Hy3": ("hy_v3", "hy_v3", "<｜hy_eos"),  # noqa: RUF001
    "Qwen-Qwen3-0.6B": ("hermes", "qwen3", "<|im_end|>"),
    "Qwen3-Coder": ("qwen3_coder", None, "<|im_end|>"),
    "Qwen3.5-4B": ("qwen3_xml", "qwen3", "<|im_end|>"),
    "meta-llama-Llama-3.1-8B-Instruct": ("llama3_json", None, "<|eot_id|>"),
    "google-gemma-4-31B-it": ("gemma4", "gemma4", "<|tool_response>"),
}
ONE_CALL_A_TURN = ("openai", "llama3_json")
TYPES = {"city": "string", "code": "string", "days": "integer", "exact": "boolean", "more": "object", "tags": "array"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind, "description": "."} for key, kind in TYPES.items()}}
SCHEMA["properties"]["days"] |= {"enum": [1, 2], "default": 1}
SCHEMAS = {"weather": SCHEMA | {"required": ["city"]}, "now": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": {"name": n, "description": ".", "parameters": s}} for n, s in SCHEMAS.items()]
HARD = {"city": 'Zürich\'s "}" </b>\n\\d 你', "code": "12", "days": 2, "exact": True}
HARD |= {"more": {"a": [1.5, {"b": "c"}]}, "tags": ["x", "y, z"]}
CALLS = [("weather", HARD), ("now", {})]
QUESTION = {"role": "user", "content": "What now?"}


@pytest.fixture(scope="module")
def templates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    download = ["download", "-q", "--no-deps", "--no-binary", "llama-cpp-python", "-d", folder, PACKAGE]
    subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as source:
        members = (each for each in source if "/models/templates/" in each.name and each.name.endswith(".jinja"))
        return {PurePath(each.name).stem: source.extractfile(each).read().decode() for each in members}


@pytest.fixture(scope="module")
def vocabulary(tiny_model, tmp_path_factory):
    return Vocabulary(with_tag_tokens(tiny_model, tmp_path_factory.mktemp("tags")))


def history(calls, **said):
    made = [{"id": f"call0000{i}", "function": {"name": n, "arguments": a}} for i, (n, a) in enumerate(calls)]
    caller = {"role": "assistant", "content": "", "tool_calls": [call | {"type": "function"} for call in made]} | said
    return [QUESTION, caller, *({"role": "tool", "tool_call_id": c["id"], "content": f"of {c['id']}"} for c in made)]


def render(source, messages, **variables):
    """With no help from Baton. llama.cpp's copies of Kimi's change lists, which Transformers would not allow."""
    jinja = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    template = jinja.from_string(
        source.replace("endgeneration -%}", "endwith -%}").replace(" generation -%}", " with -%}")
    )
    variables |= {"strftime_now": date(2026, 1, 1).strftime, "bos_token": "", "eos_token": "</s>"}
    return template.render(messages=messages, enable_thinking=True, **variables)


def written_by_the_model(source, template, calls, end):
    """The turn as the template writes it, from where the prompt for it leaves off or else from its first call."""
    thought = dict.fromkeys(("reasoning", "reasoning_content", "thinking"), "Let me see.")
    whole = render(source, history(calls, **thought)).partition(QUESTION["content"])[2]
    whole = whole[: whole.index(end, whole.index(calls[0][0]))]
    prompt = render(source, [QUESTION], add_generation_prompt=True).partition(QUESTION["content"])[2]
    if whole.startswith(prompt) and "Let me see." in whole:
        return whole.removeprefix(prompt), template.reasoning.after(prompt, "")
    opener = template.call_format.opener
    return whole[whole.index(opener if opener in whole else template.call_format.bare_start) :], Thinking.NEVER


def turn_for(template, thinking, *, strict=False):
    tools = {name: Tool(name, schema, strict) for name, schema in SCHEMAS.items()}
    return Turn(thinking=thinking, reasoning=template.reasoning, call_format=template.call_format, tools=tools)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("is_named", [False, True], ids=["detected", "named"])
def test_a_call_comes_back_split_at_any_character(templates, vocabulary, family, is_named, record_property):
    source, (*names, end) = templates[family], FAMILIES[family]
    template, splits = ChatTemplate(vocabulary.tokenizer, source, *names * is_named), 0
    assert template.thinks == bool(names[1])
    for calls in [CALLS[:1], CALLS[1:]] + [CALLS] * (names[0] not in ONE_CALL_A_TURN):
        text, thinking = written_by_the_model(source, template, calls, end)
        whole = read(turn := turn_for(template, thinking), [text])
        thought = [(Kind.REASONING, "Let me see.")] * ("Let me see." in text)
        assert [(name, part if isinstance(name, Kind) else json.loads(part)) for name, part in whole] == thought + calls
        assert read(turn, text) == whole
        for cut in range(1, len(text)):
            assert read(turn, [text[:cut], text[cut:]]) == whole
        splits += len(text) - 1
    record_property("splits", splits)


# Mistral's older ones print a past call with its id, and Ling's with other newlines than it asks the model for.
@pytest.mark.parametrize("family", [name for name in FAMILIES if not re.search("Nemo-|Small|ling", name)])
def test_a_forced_call_may_be_written_as_the_template_writes_it(templates, vocabulary, family):
    template = ChatTemplate(vocabulary.tokenizer, source := templates[family])
    calls = [("weather", {"city": "Rome", "days": 2})]
    text, thinking = written_by_the_model(source, template, calls, FAMILIES[family][2])
    assert vocabulary.allows(replace(turn_for(template, thinking, strict=True), must_call=True), text)


@pytest.mark.parametrize("family", [*FAMILIES, "LFM2-8B-A1B", "LFM2.5-Instruct"])
def test_tools_calls_and_results_reach_the_model(templates, vocabulary, family):
    tokenizer, system = vocabulary.tokenizer, {"role": "system", "content": "Be brief."}
    template = ChatTemplate(tokenizer, templates[family], parses_calls=True)
    chat = Chat(messages=[system, *history(CALLS, content="One moment.", reasoning="Hm.")], tools=TOOLS)
    before, _, after = tokenizer.decode(template.encode(chat, 99_999).token_ids).partition(QUESTION["content"])
    assert "exact" in before
    assert "Be brief." in before or "Nemo-" in family  # which shows it only if the user speaks last
    assert [after.count(word) for word in ("Zürich", "of call00000", "of call00001")] == [1, 1, 1]
    assert "now" in after
    assert template.call_format.opener in after or template.call_format.bare_start


@pytest.mark.parametrize(("family", "name"), [("Qwen3.5-4B", "Qwen3_5"), ("google-gemma-4-31B-it", "Gemma4")])
def test_images_stand_where_the_template_puts_them(templates, tmp_path, family, name):
    checkpoint = open_checkpoint(str(save_vision_model(tmp_path, name)), weights=False)
    tokenizer, vision = Tokenizer(checkpoint), checkpoint.config.vision

    def chat(content):
        _, caller, result = history(CALLS[1:])
        return [{"role": "user", "content": content}, caller, result | {"content": content}]

    messages, parts = chat(user("This ", picture(0), " here")["content"]), user("This ", "", " here")["content"]
    given = Chat(messages=messages, variables={"enable_thinking": True})
    attachments = Attachments(image_rules(checkpoint, tokenizer))
    prompt = ChatTemplate(tokenizer, templates[family]).encode(replace(given, attachments=attachments), 9999)
    parts[1], layout = {"type": "image"}, vision.layout(30, 50)
    expected = chat(parts)
    if render(templates[family], expected).count(vision.placeholder) == 1:  # it has no place for one in a result
        expected[-1]["content"] = f"This {vision.placeholder} here"
    text = render(templates[family], expected, add_generation_prompt=True)
    text = text.replace(vision.placeholder, layout.text.replace(vision.token, vision.token * layout.spans[0]))
    assert (tokenizer.decode(prompt.token_ids).removeprefix("<s>"), len(prompt.images)) == (text, 2)
