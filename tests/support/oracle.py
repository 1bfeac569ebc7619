"""Transformers, as the judge of what a model says."""

import functools

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

NEAR_TIE = 1e-3


class Oracle:
    def __init__(self, model):
        is_causal_lm = type(AutoConfig.from_pretrained(model)) in MODEL_FOR_CAUSAL_LM_MAPPING
        auto = AutoModelForCausalLM if is_causal_lm else AutoModelForImageTextToText
        self._model = auto.from_pretrained(model, dtype=torch.float32).eval()
        self._top_two = functools.cache(lambda prompt, answer: self.logits(prompt, answer).topk(2))

    @torch.no_grad()
    def logits(self, prompt, answer):
        """The logits from which each token of the answer is chosen."""
        return self._model(torch.tensor([[*prompt, *answer[:-1]]]), logits_to_keep=len(answer)).logits[0]

    def check_greedy(self, prompt, answer):
        """Each token is the best one after those before it, so the answer is the one that greedy decoding gives.

        The second best is allowed in a near-tie. Returns how often that happened.
        """
        values, tokens = self._top_two(tuple(prompt), tuple(answer))
        for position, (token, top, (best, second)) in enumerate(zip(answer, values, tokens.tolist(), strict=True)):
            assert token == best or (token == second and top[0] - top[1] < NEAR_TIE), f"token {position} differs"
        return int((tokens[:, 0] != torch.tensor(answer)).sum())
