"""--models: which flags a further model has of its own, and which it takes from the first."""

from collections.abc import Mapping
from dataclasses import fields

from baton.config.engine import flag
from baton.config.logs import LogConfig
from baton.config.values import read_json
from baton.core.errors import BatonError
from baton_cli.flags.sources import CONFIG, read_settings
from baton_cli.flags.words import MODEL, MODELS, Flag, Given, Reading
from baton_router.config import EACH_MODELS, MODELS_OWN, RouterConfig

_OF_THE_SERVER = {
    *(flag(each.name) for each in (*fields(RouterConfig), *fields(LogConfig))),
    *("--workers", "--worker-tls-ca", "--headless", CONFIG.name, MODELS),
} - {*map(flag, (*MODELS_OWN, *EACH_MODELS))}
INHERITED = {
    *_OF_THE_SERVER,
    *map(flag, EACH_MODELS),
    *("--download-dir", "--device", "--dtype", "--load-format", "--threads", "--gpu-memory-utilization"),
    *("--enforce-eager", "--allow-kernel-fallback", "--kv", "--kv-transfer", "--max-waiting", "--step-timeout"),
    *("--target-ttft", "--target-tpot", "--autoscale-period", "--scale-down-delay", "--manual-hold"),
}


def read_model(text: str, number: int, flags: Mapping[str, Flag]) -> Reading:
    """One value of --models: a model, or a JSON object of its flags."""
    if not text.lstrip().startswith("{"):
        return Reading([Given(flags[MODEL], (text,))])
    source = f"{MODELS}, number {number}"
    try:
        reading = read_settings(read_json(source, text, dict), flags, source)
    except BatonError as error:
        return Reading(problems=[str(error)])
    names = [each.flag.name for each in reading.given]
    if MODEL not in names:
        reading.problems.append(f'{source} needs the key "model".')
    reading.problems += [
        f"{source}: {name} is for the whole server; give it outside {MODELS}."
        for name in names
        if name in _OF_THE_SERVER
    ]
    return reading
