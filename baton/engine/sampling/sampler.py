"""From logits to tokens, on the device. All that it needs is rebuilt from a sequence's tokens and parameters."""

import math
from collections.abc import Callable, Collection, Iterator
from copy import copy
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.core.request import Finish, TokenLogprobs
from baton.engine.sampling import verifier
from baton.engine.sequence import Chunk, Samples, Sequence
from baton.kernels.device import Device
from baton.kernels.interface import Ops, Sampling

Edit = tuple[Collection[int], Any]
"""Token ids, and one number for them all or one for each."""


class Sampler:
    def __init__(self, ops: Ops, device: Device) -> None:
        self._ops, self._device = ops, device
        # What each value of a mask's byte adds to its eight tokens' logits.
        bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
        self._byte_biases = device.upload(np.where(bits, 0, -math.inf).astype(np.float32))

    def sample(
        self, all_logits: Tensor, chunks: list[Chunk], sampling: Sampling
    ) -> tuple[Tensor, Callable[[], Samples]]:
        """A token for each row that samples, and a call that waits for the results. It changes the logits."""
        sampled, scored = [chunk for chunk in chunks if chunk.samples], [chunk for chunk in chunks if chunk.scored]
        sequences, has_drafts = [chunk.sequence for chunk in sampled], len(sampling.seed) > len(sampled)
        views = [view for chunk in sampled for view in _views(chunk)] if has_drafts else sequences
        logits = all_logits[: len(views)] if scored else all_logits
        special = {row: view for row, view in enumerate(views) if not view.is_plain}
        reported = {row: view for row, view in special.items() if view.request.params.logprobs is not None}
        if reported:  # logprobs are the model's own, before any adjustment
            rows = self._device.upload(np.array(list(reported)))
            logprobs = logits[rows].log_softmax(dim=1)
        failed: dict[Sequence, Finish] = {}
        if special:
            self._adjust(logits, special)
            failed = dict.fromkeys(self._mask(logits, sampled, views), Finish.GRAMMAR_FAILED)

        tokens = self._ops.sample(logits, sampling) if views else logits.new_empty(0, dtype=torch.int64)
        on_host, chosen_logits = map(self._device.download, (tokens, logits.gather(1, tokens.unsqueeze(1))))
        widths = [view.request.params.logprobs or 0 for view in reported.values()]
        read_reports = self._report(logprobs, tokens[rows], widths) if reported else list
        read_scores = self._score(all_logits[len(views) :], scored) if scored else list
        copied = self._device.record()

        def read() -> Samples:
            copied.synchronize()
            owners, token_ids, is_finite = sequences, on_host.tolist(), np.isfinite(chosen_logits.numpy()[:, 0])
            reports, scores = dict(zip(reported, read_reports(), strict=True)), iter(read_scores())
            if has_drafts:
                accepted = verifier.accepted_rows(sampled, token_ids)
                owners = [chunk.sequence for chunk in sampled for _ in range(1 + len(chunk.drafts))]
                owners, token_ids = [owners[row] for row in accepted], [token_ids[row] for row in accepted]
                reports = {index: reports[row] for index, row in enumerate(accepted) if row in reports}
                is_finite = is_finite[accepted]
            not_finite = {owners[index]: Finish.NOT_FINITE for index in (~is_finite).nonzero()[0]}
            by_chunk = [(chunk, list(islice(scores, chunk.scored))) for chunk in scored]
            return Samples(owners, token_ids, reports, not_finite | failed, by_chunk)

        return tokens, read

    def _score(self, logits: Tensor, chunks: Collection[Chunk]) -> Callable[[], list[TokenLogprobs]]:
        followers = [token for chunk in chunks for token in chunk.sequence.token_ids[chunk.start + 1 :][: chunk.scored]]
        widths = [chunk.sequence.request.params.prompt_logprobs or 0 for chunk in chunks for _ in range(chunk.scored)]
        return self._report(logits.log_softmax(dim=1), self._device.upload(np.array(followers)), widths)

    def _report(self, logprobs: Tensor, tokens: Tensor, widths: list[int]) -> Callable[[], list[TokenLogprobs]]:
        """Of each row's token, with as many alternatives as its width."""
        chosen = logprobs.gather(1, tokens.unsqueeze(1))
        results = chosen[:, 0], (logprobs > chosen).sum(dim=1), *logprobs.topk(min(max(widths), logprobs.shape[1]))
        on_host = [self._device.download(result) for result in results]
        return lambda: [
            TokenLogprobs(logprob, better + 1, list(zip(top_ids, top, strict=True))[:width])
            for width, logprob, better, top, top_ids in zip(widths, *(each.tolist() for each in on_host), strict=True)
        ]

    def _mask(self, logits: Tensor, chunks: list[Chunk], views: list[Sequence]) -> list[Sequence]:
        """Rule out what grammars forbid. Returns the sequences whose grammar has failed."""
        rows = [row for row, view in enumerate(views) if view.guide]
        guided = [(chunk, chunk.sequence.guide) for chunk in chunks if chunk.sequence.guide]
        if not guided:
            return []
        masks, failed, first = np.empty((len(rows), guided[0][1].mask_bytes), np.uint8), [], 0
        for chunk, guide in guided:
            own = slice(first, first := first + 1 + len(chunk.drafts))
            unwanted = [_too_early(views[row]) for row in rows[own]]
            written = guide.write_masks(chunk.sequence.token_ids, chunk.drafts, unwanted, masks[own])
            if not written:
                failed.append(chunk.sequence)
            elif written <= len(chunk.drafts):  # no token equals these, so no row without a mask is accepted
                chunk.drafts = [draft if index < written - 1 else -1 for index, draft in enumerate(chunk.drafts)]
        biases = self._byte_biases.index_select(0, self._device.upload(masks).view(-1).int()).view(len(rows), -1)
        logits.index_add_(0, self._device.upload(np.array(rows)), biases[:, : logits.shape[1]])
        return failed

    def _adjust(self, logits: Tensor, sequences: dict[int, Sequence]) -> None:
        for find_edit, combine in _ADJUSTMENTS:
            if edits := {row: edit for row, sequence in sequences.items() if (edit := find_edit(sequence))}:
                counts = [len(token_ids) for token_ids, _ in edits.values()]
                columns = np.concatenate([np.fromiter(token_ids, np.int64) for token_ids, _ in edits.values()])
                numbers = np.concatenate([np.full(len(ids), number, np.float32) for ids, number in edits.values()])
                where = self._device.upload(np.repeat(list(edits), counts)), self._device.upload(columns)
                logits[where] = combine(logits[where], self._device.upload(numbers))


def _views(chunk: Chunk) -> Iterator[Sequence]:
    """Its sequence as each of its rows sees it, with the drafts before that row taken as tokens."""
    sequence = chunk.sequence
    for count in range(1 + len(chunk.drafts)):
        if count and not sequence.is_plain:
            sequence = copy(sequence)
            sequence.token_ids = [*sequence.token_ids, chunk.drafts[count - 1]]
        yield sequence


def _bias(sequence: Sequence) -> Edit | None:
    bias = sequence.request.params.logit_bias
    return (bias.keys(), list(bias.values())) if bias else None


def _repetition_penalty(sequence: Sequence) -> Edit | None:
    penalty = sequence.request.params.repetition_penalty
    return (set(sequence.token_ids), penalty) if penalty != 1 else None


def _count_penalties(sequence: Sequence) -> Edit | None:
    params = sequence.request.params
    if not (params.presence_penalty or params.frequency_penalty) or not sequence.num_generated:
        return None
    token_ids, counts = np.unique(sequence.token_ids[sequence.request.prompt_len :], return_counts=True)
    return token_ids, -(params.presence_penalty + params.frequency_penalty * counts)


def _too_early(sequence: Sequence) -> Collection[int]:
    return sequence.stop_ids if sequence.num_generated < sequence.request.params.min_tokens else ()


def _early_stops(sequence: Sequence) -> Edit | None:
    """A grammar's mask does this itself, since the grammar may end sooner."""
    return (token_ids, -math.inf) if not sequence.guide and (token_ids := _too_early(sequence)) else None


_ADJUSTMENTS: list[tuple[Callable[[Sequence], Edit | None], Callable[[Tensor, Tensor], Tensor]]] = [
    (_bias, torch.add),
    (_repetition_penalty, lambda logits, penalty: torch.where(logits > 0, logits / penalty, logits * penalty)),
    (_count_penalties, torch.add),
    (_early_stops, torch.add),
]
