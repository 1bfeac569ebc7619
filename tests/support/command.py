"""The `baton` command in the test's own process."""

from baton_cli.flags.parse import parse
from baton_cli.main import app


def parse_command(*words):
    return parse(app, [*map(str, words)], {})


def run_command(*words):
    call = parse_command(*words)
    call.function(**call.arguments)
