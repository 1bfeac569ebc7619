"""The `baton` command in the test's own process."""

from baton_cli.flags.parse import parse
from baton_cli.main import app


def run_command(*words):
    call = parse(app, [*map(str, words)], {})
    call.function(**call.arguments)
