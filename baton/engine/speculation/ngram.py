"""Guesses that the last few tokens go on as they did before."""

from itertools import takewhile
from operator import eq

from baton.engine.sequence import Chunk, Sequence
from baton.engine.speculation.proposer import Proposer


class NgramProposer(Proposer):
    is_free = True

    def __init__(self, most_drafts: int, shortest: int, longest: int) -> None:
        self.most_drafts, self._sizes = most_drafts, range(shortest, longest + 1)

    def propose(self, chunks: list[Chunk], lengths: list[int]) -> list[list[int]]:
        return [self._after(chunk, length) for chunk, length in zip(chunks, lengths, strict=True)]

    def _after(self, chunk: Chunk, length: int) -> list[int]:
        """A step that is still in flight is taken to go on as the match does."""
        known = len(chunk.sequence.token_ids)
        following = self._look_up(chunk.sequence, chunk.latest_end - known + length)
        skipped = chunk.end - known + sum(takewhile(bool, map(eq, following, chunk.unjudged)))
        return following[skipped : skipped + length]

    def _look_up(self, sequence: Sequence, length: int) -> list[int]:
        # A character for each token, so that the search is str's own.
        tokens, text = sequence.token_ids, sequence.proposer_state or ""
        text = sequence.proposer_state = text + "".join(map(chr, tokens[len(text) :]))
        after = len(text) - 1
        following: list[int] = []
        for size in self._sizes:  # a longer match never ends later than a shorter one
            if (start := text.rfind(text[-size:], 0, after)) < 0:
                break
            after = start + size
            following = tokens[after : after + length]
        return (following * length)[:length]  # a match near the end is a cycle
