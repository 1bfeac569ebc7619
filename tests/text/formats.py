"""The same answer as the large models' families write it, beside those that the router's tests use too."""

# ruff: noqa: RUF001 - DeepSeek's tags have the wide bar

import json

from tokenizers import AddedToken, Tokenizer

from tests.support import turns
from tests.support.tiny import edit_json

_CITY = turns.CALLS[0][1]["city"]
_JSON = json.dumps(turns.CALLS[0][1], ensure_ascii=False)
_VALUES = [("city", _CITY, "true"), ("days", "2", "false"), ("exact", "true", "false")]
_PYTHON = f"[weather(city={json.dumps(_CITY, ensure_ascii=False)}, days=2, exact=True), now()]"


def _each(form):
    return "".join(form.format(*value) for value in _VALUES)


# For each format: what gives it away in a template, and CALLS.
FORMATS = turns.FORMATS | {
    "deepseek 3": (
        "<｜tool▁calls▁begin｜>```json",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n{_JSON}\n```<｜tool▁call▁end｜>\n"
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    "deepseek 3.1": (
        "<｜tool▁calls▁begin｜>",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{_JSON}<｜tool▁call▁end｜>"
        "<｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    "deepseek 3.2": (
        "<｜DSML｜function_calls>",
        '<｜DSML｜function_calls>\n<｜DSML｜invoke name="weather">\n'
        + _each('<｜DSML｜parameter name="{0}" string="{2}">{1}</｜DSML｜parameter>\n')
        + '</｜DSML｜invoke>\n<｜DSML｜invoke name="now">\n</｜DSML｜invoke>\n</｜DSML｜function_calls>',
    ),
    "kimi": (
        "<|tool_calls_section_begin|>",
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{_JSON}"
        "<|tool_call_end|><|tool_call_begin|>functions.now:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
        "<|tool_calls_section_end|>",
    ),
    "glm 4.5": (
        "<tool_call><arg_key>",
        "<tool_call>weather\n"
        + _each("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n")
        + "</tool_call>\n<tool_call>now\n</tool_call>",
    ),
    "glm 4.7": (
        "</arg_key><arg_value>",
        "<tool_call>weather"
        + _each("<arg_key>{}</arg_key><arg_value>{}</arg_value>")
        + "</tool_call><tool_call>now</tool_call>",
    ),
    "minimax": (
        "<minimax:tool_call>",
        '<minimax:tool_call>\n<invoke name="weather">\n'
        + _each('<parameter name="{}">{}</parameter>\n')
        + '</invoke>\n<invoke name="now">\n</invoke>\n</minimax:tool_call>',
    ),
    "nemotron": (
        "<TOOLCALL>",
        f'<TOOLCALL>[{{"name": "weather", "arguments": {_JSON}}}, {{"name": "now", "arguments": {{}}}}]</TOOLCALL>',
    ),
    "lfm2": ("<|tool_call_start|>", f"<|tool_call_start|>{_PYTHON}<|tool_call_end|>"),
    "pythonic": ("", f"<|python_tag|>{_PYTHON}"),
}

_ADDED = [f"<｜tool▁{name}｜>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")]
_ADDED += [f"<{slash}{name}>" for name in ("arg_key", "arg_value", "minimax:tool_call") for slash in ("", "/")]
_ADDED += ["<｜User｜>", "<｜Assistant｜>"]
_SPECIAL = [f"<|tool_call{name}|>" for name in ("s_section_begin", "s_section_end", "_begin", "_argument_begin")]
_SPECIAL += ["<|tool_call_start|>", "<|tool_call_end|>", "｜DSML｜"]
_SPECIAL += [f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "call", "return")]


def with_tag_tokens(model, folder):
    """A copy, less its weights, in which tags are tokens. Some are special, and one is only a part of its tags."""
    tokenizer = Tokenizer.from_file(str(turns.with_tag_tokens(model, folder) / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(tag) for tag in _ADDED])
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "config.json", vocab_size=tokenizer.get_vocab_size())
    return folder
