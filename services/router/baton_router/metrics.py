"""The router's /metrics. The first label of nearly all is the model's name."""

from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from baton.core.metrics import LATENCY_BUCKETS
from baton_router.errors import Cause
from baton_router.placement.snapshot import Kept

REGISTRY = CollectorRegistry()
_LENGTH_BUCKETS = [step * 10**power for power in range(7) for step in (1, 2, 5)]


def _histogram(name: str, meaning: str, buckets: Iterable[float] = LATENCY_BUCKETS) -> Histogram:
    return Histogram(f"baton_{name}", meaning, ["model_name"], buckets=sorted(set(buckets)), registry=REGISTRY)


def _counter(name: str, meaning: str, *labels: str) -> Counter:
    return Counter(f"baton_{name}", meaning, ["model_name", *labels], registry=REGISTRY)


def _gauge(name: str, meaning: str, *labels: str) -> Gauge:
    return Gauge(f"baton_{name}", meaning, ["model_name", *labels], registry=REGISTRY)


# `set_targets` makes these three.
TIME_TO_FIRST_TOKEN: Histogram
INTER_TOKEN_LATENCY: Histogram
TIME_PER_OUTPUT_TOKEN: Histogram
REQUEST_LATENCY = _histogram("e2e_request_latency_seconds", "From a request's arrival to a choice's last token.")
HANDOFF_TIME = _histogram("handoff_time_seconds", "From the prefill worker's token to the decode worker's first.")
PROMPT_LENGTH = _histogram("request_prompt_tokens", "Tokens in a choice's prompt.", _LENGTH_BUCKETS)
ANSWER_LENGTH = _histogram("request_generation_tokens", "Tokens in a choice's answer.", _LENGTH_BUCKETS)

PROMPT_TOKENS = _counter("prompt_tokens", "Tokens in prompts.")
CACHED_TOKENS = _counter("prompt_tokens_cached", "Prompt tokens that the first leg did not compute.")
GENERATION_TOKENS = _counter("generation_tokens", "Tokens in answers.")
FINISHED = _counter("request_success", "Choices that ended well.", "finished_reason")
FAILED = _counter("request_failure", "Requests that ended in an error, or 499 for a hang-up.", "status")
LEGS = _counter("legs", "Legs that were placed.", "role", "kind")
KEPT = _counter("prompts_not_handed_off", "Prompts that went to the worker that streams the answer.", "reason")
RESUMES = _counter("resumes", "Choices that went on from their tokens after a leg was cut short.", "cause")

CHOICES = _gauge("choices_in_progress", "Choices that were admitted and have not ended.")
WORKERS = _gauge("workers_ready", "Workers that can be given requests.", "role")
TARGETS = _gauge("latency_target_seconds", "--target-ttft and --target-tpot.", "latency")
FAILING = Gauge("baton_control_failing", "1 while discovery or an autoscaler fails.", ["part"], registry=REGISTRY)

DECISIONS = _counter("autoscaler_decisions", "The leader's decisions, one for each period.", "reason")
LEADER = _gauge("autoscaler_leader", "1 on the router that decides.")
WANTED_WORKERS = _gauge("autoscaler_wanted_workers", "The counts that the leader last chose.", "role")
NEEDED_WORKERS = _gauge("autoscaler_needed_workers", "What the last period's load needed, limits aside.", "role")

FAILING.labels("discovery")


def set_targets(ttfts: Iterable[float], tpots: Iterable[float]) -> None:
    """Once, with every model's. Each is a bucket's bound, so that the share that meets it is exact."""
    global TIME_TO_FIRST_TOKEN, INTER_TOKEN_LATENCY, TIME_PER_OUTPUT_TOKEN
    first, later = [*LATENCY_BUCKETS, *ttfts], [*LATENCY_BUCKETS, *tpots]
    TIME_TO_FIRST_TOKEN = _histogram(
        "time_to_first_token_seconds", "From a request's arrival to a choice's first token.", first
    )
    INTER_TOKEN_LATENCY = _histogram("inter_token_latency_seconds", "Between two tokens of a choice.", later)
    TIME_PER_OUTPUT_TOKEN = _histogram(
        "request_time_per_output_token_seconds", "The mean time between a choice's tokens.", later
    )


def start_at_zero(model_name: str) -> None:
    """Prometheus sees no increase in a series that it has not seen at zero."""
    latencies = TIME_TO_FIRST_TOKEN, INTER_TOKEN_LATENCY, TIME_PER_OUTPUT_TOKEN, REQUEST_LATENCY, HANDOFF_TIME
    for histogram in (*latencies, PROMPT_LENGTH, ANSWER_LENGTH):
        histogram.labels(model_name)
    for counter in (PROMPT_TOKENS, CACHED_TOKENS, GENERATION_TOKENS):
        counter.labels(model_name)
    for counter, values in (RESUMES, [*Cause]), (FAILED, [429, 500, 503]), (KEPT, [*Kept]):
        for value in values:
            counter.labels(model_name, value)
    LEADER.labels(model_name)
