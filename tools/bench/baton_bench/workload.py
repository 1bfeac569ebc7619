"""A workload: which requests arrive, and when."""

import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from baton.config.engine import flag, require_range
from baton.core.errors import BatonError
from baton_bench.config import MAX_TOKENS, require_positive

if TYPE_CHECKING:
    from baton_bench.readers.rows import Row

CountTokens = Callable[[str], int]

NUM_PROMPTS = 100
_INPUT_LEN, _OUTPUT_LEN = 256, 64


@dataclass(frozen=True, slots=True)
class Item:
    arrival: float
    """Seconds from the start."""
    prompt_tokens: int
    output_tokens: int
    text: str | None = None
    prefix_ids: tuple[int, ...] = ()
    """Names the prompt's first blocks, of which the last may be partial. What follows them is shared with no other."""


@dataclass(frozen=True)
class Workload:
    items: tuple[Item, ...]
    """In order of arrival, from 0."""
    prefix_block: int = 512
    """How many tokens each of an item's `prefix_ids` stands for."""
    notes: tuple[str, ...] = ()

    @property
    def duration(self) -> float:
        return self.items[-1].arrival

    @property
    def request_rate(self) -> float:
        return (len(self.items) - 1) / self.duration if self.duration else math.inf


@dataclass(frozen=True, kw_only=True)
class RequestsConfig:
    dataset_path: str | None = None
    """A workload file: ShareGPT JSON, Mooncake JSONL, Azure CSV or a prompt on each line. By default, prompts are
    made up."""
    dataset_name: Literal["auto", "random", "sharegpt", "mooncake", "azure", "prompts"] = "auto"
    """The file's format, which auto tells from its content."""
    num_prompts: int | None = None
    """How many requests, from the file's start. By default all of a file that has times, or else up to 100, or a
    minute's worth in a plan."""
    random_input_len: int | None = None
    """The tokens in a made-up prompt, after its shared prefix. By default, 256."""
    random_output_len: int | None = None
    """The tokens in an answer, where no file says. By default, 64."""
    random_range_ratio: float = 0.0
    """Made-up lengths vary evenly by this share, up and down."""
    random_prefix_len: int = 0
    """The tokens that all made-up prompts begin with."""
    max_input_len: int | None = None
    """Cut longer prompts to this many tokens."""
    max_output_len: int | None = None
    """Cut longer answers to this many tokens."""
    trace_block_size: int = 512
    """The tokens that each of a trace's `hash_ids` stands for."""
    seed: int = 0
    """Fixes the made-up lengths and arrivals."""

    def __post_init__(self) -> None:
        require_range(self, "num_prompts", 1, 10_000_000)
        require_range(self, "random_input_len random_output_len max_input_len max_output_len", 1, MAX_TOKENS)
        require_range(self, "trace_block_size", 1, MAX_TOKENS)
        require_range(self, "random_prefix_len", 0, MAX_TOKENS)
        if not 0 <= self.random_range_ratio < 1:
            raise BatonError(f"--random-range-ratio must be from 0 to under 1, not {self.random_range_ratio!r}.")
        if self.dataset_path is None and self.dataset_name not in ("auto", "random"):
            raise BatonError(f"--dataset-name {self.dataset_name} needs --dataset-path.")
        made_up = self.random_input_len or self.random_prefix_len or self.random_range_ratio
        if self.dataset_path is not None and (made_up or self.dataset_name == "random"):
            raise BatonError("prompts come from --dataset-path or are random, not both; --max-input-len cuts a file's.")


@dataclass(frozen=True, kw_only=True)
class WorkloadConfig(RequestsConfig):
    request_rate: float | None = None
    """Requests a second, on average; inf is all at once. By default the file's own times, or else inf."""
    burstiness: float = 1.0
    """The gamma shape of the gaps at --request-rate: 1 is Poisson, less is burstier, and inf is even."""
    burst_size: int = 1
    """How many requests arrive together at --request-rate."""
    time_scale: float = 1.0
    """Multiplies a file's own times: 0.5 replays it twice as fast."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "burst_size", 1, 10_000_000)
        for name in ("request_rate", "burstiness"):
            if (value := getattr(self, name)) is not None and not value >= 1e-4:
                raise BatonError(f"{flag(name)} must be 0.0001 or more, not {value!r}.")
        require_positive(self, "time_scale")


def load_workload(config: WorkloadConfig, count_tokens: CountTokens, usual_count: int = NUM_PROMPTS) -> Workload:
    """`count_tokens` is called only for a file that holds text. `usual_count` is for requests that have no times."""
    if config.dataset_path is None:
        workload, timed = _made_up(config, usual_count), False
    else:
        workload, timed = _from_file(config.dataset_path, config, count_tokens, usual_count)
    items = tuple(_cut(item, config, workload.prefix_block, count_tokens) for item in workload.items)
    workload = replace(workload, items=items)
    if config.request_rate is None and (config.burstiness != 1 or config.burst_size != 1):
        raise BatonError("--burstiness and --burst-size need --request-rate.")
    if config.time_scale != 1 and (config.request_rate is not None or not timed):
        raise BatonError("--time-scale is for a file that has times, replayed without --request-rate.")
    return workload if config.request_rate is None else at_rate(workload, config.request_rate, config)


def at_rate(workload: Workload, rate: float, config: WorkloadConfig) -> Workload:
    """The same requests with new arrivals, whose pattern `config` gives and whose mean rate is exactly `rate`."""
    rng, size = random.Random(f"arrivals {config.seed}"), config.burst_size
    bursts = math.ceil(len(workload.items) / size)
    gaps = [1.0 if config.burstiness > 1e6 else rng.gammavariate(config.burstiness, 1) for _ in range(bursts - 1)]
    stretch = len(gaps) * size / rate / (sum(gaps) or 1)
    starts = [0.0, *(stretch * time for time in itertools.accumulate(gaps))]
    items = (replace(item, arrival=starts[index // size]) for index, item in enumerate(workload.items))
    return replace(workload, items=tuple(items))


def _made_up(config: WorkloadConfig, usual_count: int) -> Workload:
    rng, prefix = random.Random(f"lengths {config.seed}"), config.random_prefix_len

    def near(length: int) -> int:
        spread = int(length * config.random_range_ratio)
        return rng.randint(length - spread, length + spread)

    prompt, output = config.random_input_len or _INPUT_LEN, config.random_output_len or _OUTPUT_LEN
    items = (
        Item(0.0, prefix + near(prompt), near(output), prefix_ids=(0,) if prefix else ())
        for _ in range(config.num_prompts or usual_count)
    )
    return Workload(tuple(items), prefix or Workload.prefix_block)


def _from_file(path: str, config: WorkloadConfig, count_tokens: CountTokens, usual_count: int) -> tuple[Workload, bool]:
    from baton_bench.readers import read_rows

    rows, notes = read_rows(path, config.dataset_name, config.trace_block_size)
    timed = rows[0].time is not None
    if config.num_prompts and config.num_prompts > len(rows):  # repeats would be cache hits, and flatter the server
        raise BatonError(f"--num-prompts is {config.num_prompts}, but {path} holds only {len(rows)} requests.")
    if config.random_output_len and all(row.output_tokens or row.answer for row in rows):
        raise BatonError(f"{path} gives the answers' lengths; cut them with --max-output-len, not --random-output-len.")

    def item(row: "Row") -> Item:
        prompt = row.prompt_tokens or max(1, count_tokens(row.text or ""))
        output = row.output_tokens or (count_tokens(row.answer) if row.answer else 0)
        output = output or config.random_output_len or _OUTPUT_LEN
        return Item((row.time or 0.0) * config.time_scale, prompt, output, row.text, row.prefix_ids)

    chosen = rows[: config.num_prompts or (None if timed else usual_count)]
    return Workload(tuple(map(item, chosen)), config.trace_block_size, tuple(notes)), timed


def _cut(item: Item, config: WorkloadConfig, block: int, count_tokens: CountTokens) -> Item:
    if config.max_output_len and item.output_tokens > config.max_output_len:
        item = replace(item, output_tokens=config.max_output_len)
    if not (limit := config.max_input_len) or item.prompt_tokens <= limit:
        return item
    if item.text is None:
        return replace(item, prompt_tokens=limit, prefix_ids=item.prefix_ids[: math.ceil(limit / block)])
    text, tokens = item.text, item.prompt_tokens
    while tokens > limit and len(text) > 1:
        text = text[: max(1, len(text) * limit // tokens)]
        tokens = count_tokens(text)
    return replace(item, prompt_tokens=max(1, tokens), text=text)
