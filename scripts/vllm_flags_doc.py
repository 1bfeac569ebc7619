"""Rewrite the tables at the end of docs/vllm-flags.md, from those in baton/config/vllm.py."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import get_args

from baton.config.speculative import METHODS
from baton.config.vllm import SHORT_FLAGS, VLLM_FLAGS, VLLM_VALUES, VllmFlag
from baton_cli.flags.convert import plain_type
from baton_cli.main import app

PAGE = Path(__file__).parents[1] / "docs/vllm-flags.md"
MARK = "<!-- `make docs` writes the rest of this page. -->\n"


def spell(name: str, allowed: tuple[str, ...] | None) -> str:
    shorts = "".join(f" (`{short}`)" for short, long in SHORT_FLAGS.items() if long == name)
    return f"`{name}`{shorts}" + (f" other than {', '.join(allowed)}" if allowed else "")


def rows(flags: Mapping[str, VllmFlag], own_values: Mapping[str, tuple[str, ...]]) -> Iterator[str]:
    for text, names in groupby(flags, lambda name: flags[name].text):
        spelled = (spell(name, own_values.get(name, ()) + (flags[name].harmless or ())) for name in names)
        yield f"| {'; '.join(spelled)} | {text[0].upper()}{text[1:]} |"


def page() -> str:
    hints = {argument.name: argument.hint for argument in app["serve"].assemble_argument_collection()}
    own_values = {name: get_args(plain_type(hints[name])) for name in VLLM_VALUES}
    refused = {name: flag for name, flag in (VLLM_FLAGS | VLLM_VALUES).items() if flag.harmless is not None}
    lines = [
        "\n## Refused\n\n| Flags | Why, and what to do instead |\n|---|---|",
        *rows(refused, own_values),
        f"| {spell('--speculative-config.method', METHODS)} | Choose one of [those](speculation.md), or leave it out |",
        "\n## No effect\n\n| Flags | Why |\n|---|---|",
        *rows({name: flag for name, flag in VLLM_FLAGS.items() if flag.harmless is None}, {}),
    ]
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
