"""How each family of models writes tool calls. A format reads its calls, and writes the grammar that forces them."""

from baton.text.tools.gemma import Gemma4
from baton.text.tools.interface import CallFormat
from baton.text.tools.json_calls import Hermes, Llama3, Mistral
from baton.text.tools.qwen_xml import QwenXml


def choose_format(template: str, name: str | None) -> CallFormat | None:
    """By vLLM's name for its parser, or else by how the chat template writes a call."""
    mistral = Mistral(names_first="[ARGS]" in template)
    if name:
        by_name: dict[str, CallFormat] = {"hermes": Hermes(), "llama3_json": Llama3(), "mistral": mistral}
        return (by_name | {"qwen3_coder": QwenXml(), "qwen3_xml": QwenXml(), "gemma4": Gemma4()})[name]
    clues: list[tuple[tuple[str, ...], CallFormat]] = [
        (("<|tool_call>", "call:"), Gemma4()),
        (("<function=", "<parameter="), QwenXml()),
        (("<tool_call>", '"name'), Hermes()),
        (("[TOOL_CALLS]",), mistral),
        (("<|start_header_id|>", '"parameters'), Llama3()),
    ]
    return next((format for needed, format in clues if all(clue in template for clue in needed)), None)
