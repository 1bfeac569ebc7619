"""What a store does for a 2,000-token prompt with --kv-transfer store: the handoff's cost, and a hit after a restart.

python -m benchmarks.stores_fleet [BACKEND...]
"""

import random
import sys
import time
from itertools import pairwise
from statistics import median

from tests.support.fleet import Router, serve
from tests.support.stores import BACKENDS, MIB

PROMPT_TOKENS = 2000
PROMPTS = 3


def token_times(fleet: Router, prompt: list[int]) -> list[float]:
    """Seconds from the request to each token."""
    # With logprobs, even a token that is half a character has a chunk of its own.
    body = {"prompt": prompt, "max_tokens": 12, "temperature": 0, "ignore_eos": True, "stream": True, "logprobs": 0}
    started = time.perf_counter()
    response = fleet.send("/v1/completions", body).getresponse()
    return [time.perf_counter() - started for line in response if line.startswith(b"data: {")]


def measure(name: str) -> str:
    prompts = [random.Random(seed).choices(range(1000, 40000), k=PROMPT_TOKENS) for seed in range(PROMPTS)]
    with BACKENDS[name](max_bytes=1024 * MIB) as backend:
        with serve("--kv", backend.url, "--kv-transfer", "store") as fleet:
            token_times(fleet, list(range(100)))
            cold = [token_times(fleet, prompt) for prompt in prompts]
            assert fleet.total("prompt_tokens_loaded", "decode") == 96 + PROMPTS * PROMPT_TOKENS
        with serve("--kv", backend.url, "--kv-transfer", "store") as fleet:
            warm = [token_times(fleet, prompt)[0] for prompt in prompts]

    first = median(times[0] for times in cold)
    speedups = [times[0] / again for times, again in zip(cold, warm, strict=True)]
    # What the gap between the first two tokens has more than a usual one.
    added = [times[1] - times[0] - median(b - a for a, b in pairwise(times[1:])) for times in cold]
    shares = [extra / times[0] for extra, times in zip(added, cold, strict=True)]
    return (
        f"| {name} | {first:.2f} s | {1000 * median(warm):.0f} ms | {median(speedups):.0f} ({min(speedups):.0f}) "
        f"| {1000 * median(added):.0f} ms | {median(shares):.1%} ({max(shares):.1%}) |"
    )


if __name__ == "__main__":
    print("| Backend | First token, cold | After a restart | Times sooner | Handoff adds | Of the cold time |")
    print("|---" * 6 + "|")
    for backend_name in sys.argv[1:] or BACKENDS:
        print(measure(backend_name), flush=True)
