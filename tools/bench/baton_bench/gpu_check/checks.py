"""Whether the GPU path is right: each kernel against its reference, and full-width layers against Transformers."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import mean
from typing import Any

import torch

from baton.checkpoint.parse import parse_model_config
from baton.core.cache_spec import BLOCK_SIZE
from baton.core.parallel import Split
from baton.engine.engine import Engine
from baton.kernels.backends import create_gpu_ops
from baton.kernels.self_check import Share, kernels_of
from baton_bench.gpu_check.bench import Bench, Finding
from baton_bench.gpu_check.models import Config

_LAYERS, _ANSWER = 2, 2 * BLOCK_SIZE
# Both round to 16 bits, at different points. A real fault is off by far more.
_MOST_ERROR = 2
Answer = list[tuple[int, float]]


def check_kernels(bench: Bench, kind: str, storage: Config, **options: Any) -> Iterator[Finding]:
    return check_kernels_of(bench, getattr(bench.sizes, kind) | storage, **options)


def check_kernels_of(bench: Bench, config: Config, **options: Any) -> Iterator[Finding]:
    """The `options` are those of a `Share`."""
    model = parse_model_config(config)
    _, failed = create_gpu_ops(bench.gpu, bench.dtype, [share := Share(model, Split(), model.vocab_size, **options)])
    yield Finding(f"{', '.join(failed)} FAILED" if failed else f"{', '.join(kernels_of(share))} pass", {}, not failed)


def check_layers(bench: Bench) -> Iterator[Finding]:
    """Each logprob of our answers is held against Transformers' in float32, and so is its own in our type."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = bench.sizes
    folder = bench.save_config(sizes.dense | {"num_hidden_layers": _LAYERS, "tie_word_embeddings": True})
    torch.manual_seed(0)
    with bench.gpu.torch_device:
        oracle = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=bench.dtype).eval()
    oracle.save_pretrained(folder)

    lengths = [sizes.long_prompt + 3, *(1 + row * 37 % sizes.context for row in range(1, max(sizes.batches)))]
    prompts, length = [bench.tokens(each) for each in lengths], min(_ANSWER, sizes.steps)
    blocks = [-(-(each + length) // BLOCK_SIZE) for each in lengths]
    ways: dict[str, dict[str, Any]] = {
        "in graphs": {"num_gpu_blocks_override": sum(blocks)},
        "eager": {"num_gpu_blocks_override": sum(blocks), "enforce_eager": True},
        "with a full pool": {"num_gpu_blocks_override": blocks[0] + sum(blocks[1:]) // 4},
    }
    answers, preemptions = {}, {}
    for way, settings in ways.items():
        engine = bench.start(folder, load_format="auto", **settings)
        answers[way], preemptions[way] = _answer(bench, engine, prompts, length), engine.stats().preemptions

    narrow = {way: _score(oracle, prompts, own) for way, own in answers.items()}
    for way, own in answers.items():
        exact = _score(oracle.float(), prompts, own)
        ours = [abs(logprob - each) for (_, logprob), each in zip(sum(own, []), exact, strict=True)]  # noqa: RUF017
        theirs = [abs(logprob - each) for logprob, each in zip(narrow[way], exact, strict=True)]
        yield Finding(
            f"{len(prompts)} requests of up to {lengths[0]} tokens, {way} ({preemptions[way]} preemptions): logprobs "
            f"are off by {mean(ours):.4f} on average and {max(ours):.3f} at most; Transformers' own by "
            f"{mean(theirs):.4f} and {max(theirs):.3f}",
            {"mean_error": mean(ours), "transformers_mean_error": mean(theirs)},
            mean(ours) <= _MOST_ERROR * mean(theirs) and max(ours) <= _MOST_ERROR * max(theirs),
        )


def _answer(bench: Bench, engine: Engine, prompts: list[list[int]], length: int) -> list[Answer]:
    ids = [bench.add(engine, prompt, max_tokens=length, logprobs=0) for prompt in prompts]
    answers: defaultdict[int, Answer] = defaultdict(list)
    while engine.has_requests:
        for output in engine.step():
            answers[output.request_id] += zip(output.token_ids, [each.logprob for each in output.logprobs], strict=True)
    return [answers[each] for each in ids]


@torch.no_grad()
def _score(oracle: Any, prompts: list[list[int]], answers: list[Answer]) -> list[float]:
    logprobs = []
    for prompt, answer in zip(prompts, answers, strict=True):
        tokens = torch.tensor([prompt + [token for token, _ in answer]], device=oracle.device)
        logits = oracle(tokens[:, :-1], logits_to_keep=len(answer), use_cache=False).logits[0]
        logprobs += logits.float().log_softmax(1).gather(1, tokens[0, len(prompt) :, None])[:, 0].tolist()
    return logprobs
