"""Print docs/settings.md, from the settings' own declarations."""

from functools import reduce
from operator import getitem
from typing import Literal, get_args, get_origin

from baton_cli.main import app

COMMANDS = ("serve", "prefill", "decode", "router", "kvstore", "chat", "status")
COMMANDS += ("bench serve", "bench throughput", "bench latency", "bench tune", "plan", "gpu-check")

INTRO = """\
# Settings

Use this page to look up a flag. `make docs` writes it from the declarations in the code.

Each flag can also be set by a variable: `--max-model-len` is `BATON_MAX_MODEL_LEN`. A flag wins over
[a config file](vllm-flags.md#config-files), which wins over a variable. The flags from `--model` to
`--mm-processor-kwargs`, from `--generation-config` to `--seed` and from `--device` to `--threads` are also arguments of
`LLM`, as in `LLM(model, max_model_len=2048)`.
[vllm-flags.md](vllm-flags.md) covers the flags that only vLLM has.

| Flag | Commands | Default | Meaning |
|---|---|---|---|"""


def main() -> None:
    commands_by_row: dict[tuple[str, str, str], list[str]] = {}
    for command in COMMANDS:
        for argument in reduce(getitem, command.split(), app).assemble_argument_collection(parse_docstring=True):
            if argument.show:
                flags = ", ".join(f"`{name}`" for name in argument.names)
                default = "required" if argument.required else argument.field_info.default
                choices = get_args(argument.hint) if get_origin(argument.hint) is Literal else ()
                default = " ".join(f"`{each}`" for each in default) if isinstance(default, tuple) else default
                meaning = " ".join(f"{argument.parameter.help}".split())
                meaning += f" One of {', '.join(choices)}." if choices else ""
                row = flags, "" if default is None else str(default), meaning
                commands_by_row.setdefault(row, []).append(command)
    print(INTRO)
    for (flags, default, meaning), commands in commands_by_row.items():
        print(f"| {flags} | {', '.join(commands)} | {default} | {meaning} |")


if __name__ == "__main__":
    main()
