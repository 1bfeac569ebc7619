"""Speculation against plain decoding: python -m benchmarks.speculation [copy] [miss] [draft] [overlap]"""

import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from baton import LLM
from baton.checkpoint.files import open_checkpoint
from baton.config.engine import ModelChoice
from baton.engine.engine import Engine
from tests.support.engines import make_request, run
from tests.support.heads import HEADS, save_random_head

SMALL, LARGE, TOKENS, ROUNDS = ModelChoice.model, "HuggingFaceTB/SmolLM2-360M-Instruct", 128, 5
CODE = '''def total_price(items, tax):
    """Add up the items of an order, with tax."""
    total = 0
    for item in items:
        if item.quantity <= 0:
            raise ValueError("a quantity must be positive")
        price = item.unit_price * item.quantity
        if item.on_sale:
            price = price * (1 - item.discount)
        total = total + price
    shipping = 0 if total > 50 else 4.95
    return round(total * (1 + tax) + shipping, 2)
'''
EDIT = f"# Before:\n{CODE}\n# After, with `item` renamed to `line`:\n{CODE.partition('item in')[0]}line in"
STORY = "The lighthouse keeper opened the letter and"
QUESTION = "<|im_start|>user\nExplain how a rainbow forms.<|im_end|>\n<|im_start|>assistant\n"


def race(engines: list[Engine], prompt: list[int], **params: float) -> list[float]:
    """Each one's seconds. Whichever has fewer tokens takes the next step, so both meet the same machine."""
    seconds, tokens = [0.0, 0.0], [0, 0]
    for engine in engines:
        engine.add(make_request(prompt, max_tokens=TOKENS, **params))
    while min(tokens) < TOKENS:
        behind, started = tokens.index(min(tokens)), time.perf_counter()
        tokens[behind] += len(engines[behind].step())
        seconds[behind] += time.perf_counter() - started
    return seconds


def compare(
    title: str, plain: LLM, model: str, config: dict[str, object] | None, text: str, temperature: float = 0
) -> None:
    engines, prompt = [plain._engine, LLM(model, speculative_config=config)._engine], plain._tokenizer.encode(text, 999)
    for engine in engines:  # so that the prompt is cached
        run(engine, make_request(prompt, max_tokens=1))
    rounds = [race(engines, prompt, seed=seed, temperature=temperature) for seed in range(ROUNDS)]
    (slow, fast), stats = (ROUNDS * TOKENS / sum(each) for each in zip(*rounds, strict=True)), engines[1].stats()
    accepted = f"{stats.accepted_draft_tokens} of {stats.draft_tokens}"
    print(f"| {title} | {slow:.0f} | {fast:.0f} | {fast / slow:.2f} | {accepted} |", flush=True)


def count_steps(text: str, drafts: int, *, overlaps: bool) -> int:
    config = {"method": "ngram", "num_speculative_tokens": drafts, "adaptive": False}
    llm, steps = LLM(speculative_config=config, async_scheduling=overlaps), 0
    llm._engine.add(make_request(llm._tokenizer.encode(text, 999), max_tokens=TOKENS))
    while llm._engine.has_requests:
        steps += bool(llm._engine.step())
    return steps


def save_random_draft(folder: Path) -> Path:
    """A third of the model's layers, with random weights."""
    config = AutoConfig.from_pretrained(SMALL, num_hidden_layers=10, tie_word_embeddings=False)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMALL).save_pretrained(folder)
    return folder


def main(parts: list[str]) -> None:
    print("| Case | Plain, tokens/s | Speculative | Ratio | Drafts accepted |\n|---|---|---|---|---|")
    plain, ngram = LLM(), {"method": "ngram", "num_speculative_tokens": 8}
    if "copy" in parts:
        compare("`ngram`, renaming a variable in a function", plain, SMALL, ngram, EDIT)
    if "miss" in parts:
        compare("No speculation in either, to show the noise", plain, SMALL, None, QUESTION)
        compare("`ngram`, a story at temperature 1", plain, SMALL, ngram, STORY, 1)
        for method in ("draft_model", *HEADS):
            with tempfile.TemporaryDirectory() as name:
                folder, shape = Path(name), open_checkpoint(SMALL, weights=False).config
                if method in HEADS:
                    save_random_head(folder, method, shape, torch.bfloat16)
                else:
                    save_random_draft(folder)
                config = {"method": method, "model": name}
                compare(f"`{method}` with random weights", plain, SMALL, config, QUESTION)
    if "draft" in parts:
        plain = LLM(LARGE)
        compare("135M drafts for 360M, a question", plain, LARGE, {"model": SMALL}, QUESTION)
        fixed = {"model": SMALL, "adaptive": False, "num_speculative_tokens": 1}
        compare("The same, with one draft in every step", plain, LARGE, fixed, QUESTION)
    if "overlap" in parts:
        print("\n| Steps with `ngram` | Not overlapped | Overlapped |\n|---|---|---|")
        for title, text, drafts in [("Renaming", EDIT, 3), ("Renaming", EDIT, 8), ("A question", QUESTION, 8)]:
            apart, overlapped = (count_steps(text, drafts, overlaps=each) for each in (False, True))
            print(f"| {title}, {drafts} drafts | {apart} | {overlapped} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["copy", "miss", "draft", "overlap"])
