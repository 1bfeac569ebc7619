"""Transformers' beam search, as the judge of ours."""

import torch
from transformers import AutoModelForCausalLM


class BeamOracle:
    def __init__(self, model):
        self._model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()

    def beams(self, prompt, width, max_tokens, **options):
        """Best first: each beam's tokens after the prompt, and its score."""
        result = self._model.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
            num_beams=width,
            num_return_sequences=width,
            max_new_tokens=max_tokens,
            do_sample=False,
            pad_token_id=0,
            return_dict_in_generate=True,
            output_scores=True,
            **options,
        )
        lengths = (result.beam_indices >= 0).sum(1).tolist()
        tokens = [row[len(prompt) :][:length] for row, length in zip(result.sequences.tolist(), lengths, strict=True)]
        return tokens, result.sequences_scores.tolist()
