"""Texts a second through /v1/embeddings and the `openai` client, against sentence-transformers in this process.

python -m benchmarks.embeddings [MODEL] [flags of baton serve]
"""

import argparse
import random
import statistics
import time
from pydoc_data.topics import topics

import numpy as np
from sentence_transformers import SentenceTransformer

from tests.support.fleet import serve


def mixed_texts(count: int, seed: int) -> list[str]:
    """Pieces of Python's manual, of 3 to 200 words. As with queries and passages, most are short."""
    words, rng = " ".join(topics.values()).split(), random.Random(seed)
    starts = (rng.randrange(len(words) - 200) for _ in range(count))
    return [" ".join(words[start : start + round(3 * (200 / 3) ** rng.random())]) for start in starts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--texts", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    args, flags = parser.parse_known_args()
    theirs = SentenceTransformer(args.model)
    with serve(args.model, *flags) as fleet:

        def post(texts: list[str]) -> list[list[float]]:
            cut = {"truncate_prompt_tokens": -1}
            return [
                each.embedding for each in fleet.client.embeddings.create(model="", input=texts, extra_body=cut).data
            ]

        def in_32s(texts: list[str]) -> list[list[str]]:
            return [texts[start : start + 32] for start in range(0, len(texts), 32)]

        # Given all at once, sentence-transformers sorts them by length, and so pads far less.
        cases = {
            "all in one call": (post, theirs.encode),
            "32 to a call": (
                lambda texts: np.concatenate([*map(post, in_32s(texts))]),
                lambda texts: np.concatenate([*map(theirs.encode, in_32s(texts))]),
            ),
        }
        for name, pair in cases.items():
            rates, error = ([], []), 0.0
            for seed in range(-1, args.rounds):
                texts, vectors = mixed_texts(args.texts if seed >= 0 else 32, seed), []
                for embed, own in zip(pair, rates, strict=True):
                    time.sleep(0.3)  # until the other's threads have stopped spinning
                    start = time.perf_counter()
                    vectors.append(np.array(embed(texts)))
                    own += [len(texts) / (time.perf_counter() - start)] * (seed >= 0)
                error = max(error, np.abs(vectors[0] - vectors[1]).max())
            ours, others = map(statistics.median, rates)
            print(f"{name}: Baton {ours:.0f} a second, sentence-transformers {others:.0f}: {ours / others:.2f} times")
            print(f"  The vectors differ by {error:.1e} at most.")


if __name__ == "__main__":
    main()
