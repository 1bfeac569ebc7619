"""The mean KL divergence from the float32 model on a text, for each set of engine flags.

python -c "from pydoc_data.topics import topics; print(*topics.values(), sep='\\n')" > text.txt
python -m benchmarks.divergence MODEL text.txt "--quantization int8" "--kv-cache-dtype fp8" "--dtype bfloat16"

It follows `llama-perplexity --kl-divergence -c 512`, so that the figures compare: the text is cut into chunks of 512
tokens, each runs alone, and the predictions from its second half are scored.
"""

import argparse
import shlex
from array import array
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from baton.checkpoint.files import open_checkpoint
from baton.config.keywords import read_keywords
from baton.core.cache_spec import BLOCK_SIZE, RecurrentSpec
from baton.core.request import Request
from baton.core.sampling_params import SamplingParams
from baton.engine.defaults import settle_defaults
from baton.engine.sequence import BlockTable, Chunk, Sequence
from baton.engine.start import load_rank
from baton.kernels.device import Gpu, open_device
from baton.text.tokenizer import Tokenizer

CHUNK = 512
FIRST_SCORED, BLOCKS = CHUNK // 2, CHUNK // BLOCK_SIZE
# llama-perplexity leaves out the tokens to which the float32 model gives less.
LEAST_LOGPROB = -16


def read_chunks(model: str, text: str, count: int) -> list[list[int]]:
    """If the tokenizer begins a text with a special token, that replaces each chunk's first."""
    tokenizer = Tokenizer(open_checkpoint(model, weights=False))
    tokens, plain = (tokenizer.encode(text, 4 * len(text) + 2, add_special_tokens=each) for each in (True, False))
    if len(tokens) < count * CHUNK:
        raise SystemExit(f"The text has {len(tokens)} tokens, and {count} chunks need {count * CHUNK}.")
    chunks = [tokens[start : start + CHUNK] for start in range(0, count * CHUNK, CHUNK)]
    return chunks if tokens[0] == plain[0] else [[tokens[0], *chunk[1:]] for chunk in chunks]


def logprobs(model: str, flags: str, chunks: list[list[int]]) -> Iterator[Tensor]:
    """For each chunk, [scored tokens, vocabulary]. Every flag takes a value."""
    words = [part for word in shlex.split(flags) for part in word.split("=", 1)]
    names = (word.removeprefix("--").replace("-", "_") for word in words[::2])
    values = (int(word) if word.isdigit() else word for word in words[1::2])
    sizes = {"max_model_len": CHUNK, "max_num_batched_tokens": CHUNK, "num_gpu_blocks_override": 2 * BLOCKS}
    choice, config, _ = read_keywords(model, sizes | dict(zip(names, values, strict=True)))
    checkpoint, device = open_checkpoint(choice, weights=True), open_device(config.device)
    config = settle_defaults(config, checkpoint.config, device.info if isinstance(device, Gpu) else None)
    runner = load_rank(checkpoint, config, device, moves_kv=False).runner
    ids = [[0, 0] if isinstance(spec, RecurrentSpec) else range(BLOCKS) for spec in runner.cache.table_specs]
    for tokens in chunks:
        request = Request(id=0, token_ids=tokens, prompt_len=CHUNK, params=SamplingParams())
        sequence = Sequence(request, tokens, tables=[BlockTable(array("i", own)) for own in ids])
        runner.forward([Chunk(sequence, 0, FIRST_SCORED, samples=False)])
        step = runner.forward(
            [Chunk(sequence, FIRST_SCORED, CHUNK - 1, samples=False, scored=CHUNK - 1 - FIRST_SCORED)]
        )
        yield step.logits().cpu().log_softmax(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--chunks", type=int, default=16, help="give it before the model")
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="one quoted set for each engine to measure")
    args = parser.parse_args()
    chunks = read_chunks(args.model, args.text.read_text(), args.chunks)
    exact = list(logprobs(args.model, "--dtype float32", chunks))
    following = [torch.tensor(chunk[FIRST_SCORED + 1 :])[:, None] for chunk in chunks]
    perplexity = (-torch.cat([each.gather(1, ids) for each, ids in zip(exact, following, strict=True)]).mean()).exp()
    print(f"float32: perplexity {perplexity:.4f} over {sum(map(len, exact))} tokens")
    for flags in args.flags:
        divergences, agreements = [], []
        for base, own in zip(exact, logprobs(args.model, flags, chunks), strict=True):
            divergences.append((base.exp() * (base - own)).where(base > LEAST_LOGPROB, 0).sum(1))
            agreements.append(base.argmax(1) == own.argmax(1))
        each, same = torch.cat(divergences), torch.cat(agreements).float().mean()
        error = each.std() / len(each) ** 0.5
        print(f"{flags}: mean KL {each.mean():.6f} ± {error:.6f}, same top token {same:.1%}", flush=True)


if __name__ == "__main__":
    main()
