"""Saving results. Paths are checked before the work, so that none is lost for want of a folder."""

import importlib.util
import json
import math
import os
import tempfile
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from baton.core.errors import BatonError
from baton_bench.config import OutputConfig, user_path

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 1
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def check_output(
    output: OutputConfig,
    dataset_path: str | None,
    written: Iterable[tuple[str, str | None]] = (),
    read: Iterable[tuple[str, str]] = (),
) -> None:
    """`written` and `read` are the flags and names of a command's other files."""
    if output.plot is not None:
        if Path(output.plot).suffix.lower() not in _PLOT_SUFFIXES:
            raise BatonError(f"--plot must name a .png, .svg or .pdf file, not {output.plot!r}.")
        if importlib.util.find_spec("matplotlib") is None:
            raise BatonError("--plot needs matplotlib, which is not installed; `pip install matplotlib` adds it.")
    taken = {_resolved(dataset_path): "--dataset-path"} if dataset_path else {}
    taken |= {_resolved(name): flag for flag, name in read}
    for flag, name in (("--output-json", output.output_json), ("--plot", output.plot), *written):
        if name is None:
            continue
        if (owner := taken.setdefault(_resolved(name), flag)) != flag:
            raise BatonError(f"{flag} and {owner} name the same file.")
        try:
            if (path := user_path(name)).exists():
                path.open("a").close()
            else:
                tempfile.TemporaryFile(dir=_resolved(name).parent).close()
        except OSError as error:
            raise BatonError(f"{flag}: cannot write {name}: {error.strerror}.") from error


def save(output: OutputConfig, kind: str, result: dict[str, Any], draw: Callable[["Figure"], None]) -> None:
    try:
        if name := output.output_json:
            date = datetime.now(UTC).isoformat(timespec="seconds")
            head = {"format_version": FORMAT_VERSION, "kind": kind, "baton": version("baton-serve"), "date": date}
            user_path(name).write_text(json.dumps(_finite(head | result), indent=1) + "\n")
        if name := output.plot:
            from matplotlib import rc_context
            from matplotlib.figure import Figure  # which, unlike pyplot, needs no display

            with rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
                draw(figure := Figure(layout="constrained"))
                figure.savefig(user_path(name), dpi=120)
    except OSError as error:
        raise BatonError(f"cannot write {name}: {error.strerror}.") from error


def write_text(name: str, text: str) -> None:
    try:
        user_path(name).write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise BatonError(f"cannot write {name}: {error.strerror}.") from error


def _resolved(name: str) -> Path:
    return Path(os.path.realpath(user_path(name)))


def _finite(value: Any) -> Any:
    """JSON has no infinity, so it is spelled as on the command line."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(each) for each in value]
    return "inf" if value == math.inf else value
