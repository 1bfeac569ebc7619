"""From logits to tokens, on the device. All that it needs is rebuilt from a sequence's tokens and parameters."""

import math
from collections.abc import Callable, Collection, Mapping
from itertools import accumulate, chain, islice

import numpy as np
import torch
from torch import Tensor

from baton.core.request import Finish, TokenLogprobs
from baton.engine.sampling import verifier
from baton.engine.sampling.penalties import TokenCounts
from baton.engine.sampling.token_filter import Mask, clear, make_filter, mask_bytes
from baton.engine.sequence import NO_TOKEN, Chunk, Row, Samples, Sequence
from baton.kernels.device import Device
from baton.kernels.interface import Ops, Sampling


class Sampler:
    def __init__(self, ops: Ops, device: Device, max_num_seqs: int) -> None:
        self._ops, self._device, self._counts = ops, device, TokenCounts(ops, device, max_num_seqs)
        # What each value of a mask's byte adds to its eight tokens' logits.
        bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
        self._byte_biases = device.upload(np.where(bits, 0, -math.inf).astype(np.float32))

    def sample(
        self, all_logits: Tensor, chunks: list[Chunk], sampling: Sampling
    ) -> tuple[Tensor, Callable[[], Samples]]:
        """A token for each row that samples, and a call that waits for the results. It changes the logits."""
        sampled, scored = [chunk for chunk in chunks if chunk.samples], [chunk for chunk in chunks if chunk.scored]
        sequences, count = [chunk.sequence for chunk in sampled], len(sampling.seed)
        logits, has_drafts = all_logits[:count] if scored else all_logits, count > len(sampled)
        firsts = accumulate((1 + len(chunk.drafts) for chunk in sampled), initial=0) if has_drafts else range(count)
        special = {first: chunk for chunk, first in zip(sampled, firsts, strict=False) if not chunk.sequence.is_plain}
        special_rows = [row for first, chunk in special.items() for row in _rows(first, chunk)]
        reported = {row.place: n for row in special_rows if (n := row.sequence.request.params.logprobs) is not None}
        if reported:  # logprobs are the model's own, before any adjustment
            rows = self._device.upload(np.array(list(reported)))
            logprobs = logits[rows].log_softmax(dim=1)
        failed: dict[Sequence, Finish] = {}
        if special:
            self._adjust(logits, special_rows)
            failed = self._mask(logits, special)

        tokens = self._ops.sample(logits, sampling) if count else logits.new_empty(0, dtype=torch.int64)
        on_host, chosen_logits = map(self._device.download, (tokens, logits.gather(1, tokens.unsqueeze(1))))
        read_reports = self._report(logprobs, tokens[rows], list(reported.values())) if reported else list
        read_scores = self._score(all_logits[count:], scored) if scored else list
        copied = self._device.record()

        def read() -> Samples:
            with self._device.nvtx_range("wait"):
                copied.synchronize()
            owners, token_ids, is_finite = sequences, on_host.tolist(), np.isfinite(chosen_logits.numpy()[:, 0])
            reports, scores = dict(zip(reported, read_reports(), strict=True)), iter(read_scores())
            verdicts: dict[Sequence, int] = {}
            if has_drafts:
                accepted, verdicts = verifier.accepted_rows(sampled, token_ids)
                owners = [chunk.sequence for chunk in sampled for _ in range(1 + len(chunk.drafts))]
                owners, token_ids = [owners[row] for row in accepted], [token_ids[row] for row in accepted]
                reports = {index: reports[row] for index, row in enumerate(accepted) if row in reports}
                is_finite = is_finite[accepted]
            for index in (~is_finite).nonzero()[0]:
                token_ids[index] = NO_TOKEN
            by_chunk = [(chunk, list(islice(scores, chunk.scored))) for chunk in scored]
            return Samples(owners, token_ids, reports, failed, by_chunk, accepted=verdicts)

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

    def _adjust(self, logits: Tensor, rows: list[Row]) -> None:
        self._add(logits, {row.place: bias for row in rows if (bias := row.sequence.request.params.logit_bias)})
        if penalized := [row for row in rows if row.sequence.is_penalized]:
            self._counts.penalize(logits, penalized)
        # A mask does this itself.
        early = [(row.place, stops) for row in rows if not row.sequence.is_masked and (stops := row.early_stops)]
        self._add(logits, {place: dict.fromkeys(stops, -math.inf) for place, stops in early})

    def _add(self, logits: Tensor, biases: Mapping[int, Mapping[int, float]]) -> None:
        """By row and token."""
        if biases:
            rows = np.repeat(list(biases), [len(each) for each in biases.values()])
            columns = np.fromiter(chain.from_iterable(biases.values()), np.int64)
            amounts = np.fromiter(chain.from_iterable(each.values() for each in biases.values()), np.float32)
            logits[self._device.upload(rows), self._device.upload(columns)] += self._device.upload(amounts)

    def _mask(self, logits: Tensor, chunks: dict[int, Chunk]) -> dict[Sequence, Finish]:
        """Rule out what grammars and lists of tokens forbid. Returns the sequences that cannot go on."""
        vocab_size, failed, first = logits.shape[1], {}, 0
        for sequence in (chunk.sequence for chunk in chunks.values() if not chunk.sequence.is_masked):
            if len(sequence.stop_ids) >= vocab_size and Row(0, sequence, ()).early_stops:
                failed[sequence] = Finish.RULED_OUT
        masked = [(chunk, _rows(place, chunk)) for place, chunk in chunks.items() if chunk.sequence.is_masked]
        if not (places := [row.place for _, rows in masked for row in rows]):
            return failed
        masks = np.full((len(places), mask_bytes(vocab_size)), 255, np.uint8)
        for chunk, rows in masked:
            sequence, own = chunk.sequence, masks[first : (first := first + len(rows))]
            written = len(own if chunk.masks is None else chunk.masks)
            if chunk.masks is not None:
                own[:written] = chunk.masks[:, : own.shape[1]]  # a tokenizer may have tokens that the model lacks
            usable = next((i for i in range(written) if not _narrow(own[i], rows[i], vocab_size)), written)
            if not usable:
                failed[sequence] = Finish.RULED_OUT
            elif usable < len(rows):  # no token equals these, so no row past the usable ones is accepted
                chunk.drafts = [draft if index < usable - 1 else -1 for index, draft in enumerate(chunk.drafts)]
        biases = self._byte_biases.index_select(0, self._device.upload(masks).view(-1).int()).view(len(places), -1)
        logits.index_add_(0, self._device.upload(np.array(places)), biases[:, :vocab_size])
        return failed


def _rows(first: int, chunk: Chunk) -> list[Row]:
    return [Row(first + count, chunk.sequence, chunk.drafts[:count]) for count in range(1 + len(chunk.drafts))]


def _narrow(mask: Mask, row: Row, vocab_size: int) -> bool:
    """Apply the request's own lists of tokens. False if they leave none."""
    sequence, params = row.sequence, row.sequence.request.params
    if is_filtered := params.allowed_token_ids or params.bad_words_token_ids:
        if not sequence.token_filter:
            sequence.token_filter = make_filter(params.allowed_token_ids, params.bad_words_token_ids, vocab_size)
        sequence.token_filter.narrow(mask, row.answer_backwards())
    if stops := row.early_stops:
        clear(without := mask.copy(), stops)
        if not sequence.guide or without.any():  # a grammar may end sooner
            mask[:] = without
    return not is_filtered or bool(mask.any())
