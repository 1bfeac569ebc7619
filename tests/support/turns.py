"""Tools, and the same answer as each family of models writes it."""

import shutil
from pathlib import Path

from tokenizers import AddedToken, Tokenizer

from tests.support.tiny import edit_json

HERMES_TEMPLATE = Path(__file__).parents[2] / "docs" / "hermes-tools.jinja"
WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "exact": {"type": "boolean"},
    },
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "now"}},
]
CALLS = [("weather", {"city": 'Zürich "}" </b>\n\\', "days": 2, "exact": True}), ("now", {})]

GEMMA_TAGS = ["<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>", "<tool_response|>"]
GEMMA_TAGS += ["<|channel>", "<channel|>", "<|turn>", "<turn|>"]

_ARGUMENTS = r'{"city": "Zürich \"}\" </b>\n\\", "days": 2, "exact": true}'
_OBJECTS = f'{{"name": "weather", "arguments": {_ARGUMENTS}}}', '{"name": "now", "arguments": {}}'
# For each format: what gives it away in a template, and CALLS.
FORMATS = {
    "hermes": (
        '<tool_call>{"name"',
        "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in _OBJECTS),
    ),
    "qwen xml": (
        "<tool_call><function=<parameter=",
        '<tool_call>\n<function=weather>\n<parameter=city>\nZürich "}" </b>\n\\\n</parameter>\n'
        "<parameter=days>\n2\n</parameter>\n<parameter=exact>\nTrue\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
    "llama 3": (
        '<|start_header_id|>"parameters"',
        "<|python_tag|>" + "; ".join(_OBJECTS).replace('"arguments"', '"parameters"'),
    ),
    "mistral": ("[TOOL_CALLS]", f"[TOOL_CALLS] [{', '.join(_OBJECTS)}]"),
    "mistral, names first": (
        "[TOOL_CALLS][ARGS]",
        f"[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{_ARGUMENTS}[TOOL_CALLS]now[ARGS]{{}}",
    ),
    "gemma 4": (
        "<|tool_call>call:",
        '<|tool_call>call:weather{city:<|"|>Zürich "}" </b>\n\\<|"|>,days:2,exact:true}<tool_call|>'
        "<|tool_call>call:now{}<tool_call|>",
    ),
}


def with_tag_tokens(model, folder):
    """A copy, less its weights, in which tags are tokens: special or not, as in the published tokenizers."""
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(tag) for tag in ("<think>", "</think>", "<tool_call>", "</tool_call>")])
    tokenizer.add_special_tokens(["<|python_tag|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", *GEMMA_TAGS])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "config.json", vocab_size=tokenizer.get_vocab_size())
    return folder
