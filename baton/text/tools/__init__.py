"""How each family of models writes tool calls. A format reads its calls, and writes the grammar that forces them."""

# ruff: noqa: RUF001 - DeepSeek's tags have the wide bar

from collections.abc import Container

from baton.text.parsers import Parsers, choose
from baton.text.tools.gemma import Gemma4
from baton.text.tools.harmony import Harmony
from baton.text.tools.interface import CallFormat
from baton.text.tools.json_calls import Hermes, Llama3, Mistral
from baton.text.tools.pythonic import Pythonic
from baton.text.tools.tagged_calls import NumberedCalls, TaggedCalls
from baton.text.tools.tagged_parameters import TaggedParameters

_NEWLINES = r"/\n{1,2}/"

_FUNCTION = "\n<function={name}>\n{arguments}</function>\n"
_QWEN_PARAMETER = TaggedParameters(
    "<parameter={key}>\n{value}\n</parameter>\n", unclosed_before=("\n<parameter=", "\n</function>\n</tool_call>")
)
_QWEN_XML = TaggedCalls("<tool_call>", _FUNCTION, "</tool_call>", _QWEN_PARAMETER, between="\n", is_section=False)
_SEED = TaggedCalls(
    *("<seed:tool_call>", _FUNCTION, "</seed:tool_call>"),
    TaggedParameters("<parameter={key}>{value}</parameter>\n"),
    between="\n",
    is_section=False,
)
_GLM_45 = TaggedCalls(
    *("<tool_call>", "{name}\n{arguments}", "</tool_call>"),
    TaggedParameters("<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n"),
    between="\n",
    is_section=False,
    lead=_NEWLINES,
)
_GLM_47 = TaggedCalls(
    *("<tool_call>", "{name}{arguments}", "</tool_call>"),
    TaggedParameters("<arg_key>{key}</arg_key><arg_value>{value}</arg_value>"),
    is_section=False,
)
_MINIMAX = TaggedCalls(
    *("<minimax:tool_call>", '\n<invoke name="{name}">\n{arguments}</invoke>', "\n</minimax:tool_call>"),
    TaggedParameters('<parameter name="{key}">{value}</parameter>\n'),
    lead=_NEWLINES,
)
_DEEPSEEK_V3 = TaggedCalls(
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n{arguments}\n```<｜tool▁call▁end｜>",
    "<｜tool▁calls▁end｜>",
    between="\n",
)
_DEEPSEEK_V31 = TaggedCalls(
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{arguments}<｜tool▁call▁end｜>",
    "<｜tool▁calls▁end｜>",
)
_KIMI = NumberedCalls(
    "<|tool_calls_section_begin|>",
    "<|tool_call_begin|>{name}<|tool_call_argument_begin|>{arguments}<|tool_call_end|>",
    "<|tool_calls_section_end|>",
)
_LFM2 = Pythonic("<|tool_call_start|>", "<|tool_call_end|>")


def _dsml(section: str) -> CallFormat:
    call = '\n<｜DSML｜invoke name="{name}">\n{arguments}</｜DSML｜invoke>'
    parameter = TaggedParameters('<｜DSML｜parameter name="{key}" string="{is_string}">{value}</｜DSML｜parameter>\n')
    return TaggedCalls(f"<｜DSML｜{section}>", call, f"\n</｜DSML｜{section}>", parameter, lead=_NEWLINES)


def _hunyuan(suffix: str) -> CallFormat:
    call = "\n<tool_call>{name}<tool_sep>\n{arguments}</tool_call>".replace(">", f"{suffix}>")
    parameter = "<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n".replace(">", f"{suffix}>")
    return TaggedCalls(f"<tool_calls{suffix}>", call, f"\n</tool_calls{suffix}>", TaggedParameters(parameter))


_FORMATS: Parsers[CallFormat] = [
    ("openai", ("<|channel|>analysis", "<|message|>"), Harmony()),
    ("gemma4", ("<|tool_call>", "call:"), Gemma4()),
    ("seed_oss", ("<seed:tool_call>",), _SEED),
    ("qwen3_coder qwen3_xml mimo step3p5", ("<function=", "<parameter="), _QWEN_XML),
    ("hy_v3", ("<tool_sep", ":opensource"), _hunyuan(":opensource")),
    ("hy_v3", ("<tool_sep>", "<arg_key>"), _hunyuan("")),
    ("glm45 glm47 poolside_v1", ("</arg_key><arg_value>",), _GLM_47),
    ("poolside_v1", ('"</arg_key>" -}}',), _GLM_47),
    ("glm45 ling3 poolside_v1", ("<tool_call>", "<arg_key>"), _GLM_45),
    ("minimax_m2", ("<minimax:tool_call>",), _MINIMAX),
    ("kimi_k2", ("<|tool_calls_section_begin|>",), _KIMI),
    ("deepseek_v32", ("｜DSML｜", "function_calls>"), _dsml("function_calls")),
    ("deepseek_v4", ("｜DSML｜", "tool_calls>"), _dsml("tool_calls")),
    ("deepseek_v3", ("<｜tool▁calls▁begin｜>", "```json"), _DEEPSEEK_V3),
    ("deepseek_v31", ("<｜tool▁calls▁begin｜>",), _DEEPSEEK_V31),
    ("nemotron_json", ("<TOOLCALL>",), Hermes("TOOLCALL", as_list=True)),
    ("lfm2", ("<|tool_call_start|>",), _LFM2),
    ("hermes", ("<tool_call>", '"name'), Hermes()),
    ("lfm2", ("List of tools: ", "<|im_start|>"), _LFM2),
    ("mistral", ("[TOOL_CALLS]", "[ARGS]"), Mistral(names_first=True)),
    ("mistral", ("[TOOL_CALLS]",), Mistral(names_first=False)),
    ("llama3_json", ("<|start_header_id|>", '"parameters'), Llama3()),
    ("pythonic", None, Pythonic("<|python_tag|>")),
]


def choose_format(template: str, name: str | None, tokens: Container[str] | None = None) -> CallFormat | None:
    """By vLLM's name for its parser, or else by how the chat template writes a call. `tokens` are the added ones."""
    format = choose(_FORMATS, template, name)
    # The models that were distilled from DeepSeek-R1 have its template, but not its tokens.
    is_distilled = format is _DEEPSEEK_V3 and tokens is not None and _DEEPSEEK_V3.opener not in tokens
    return None if is_distilled and not name else format
