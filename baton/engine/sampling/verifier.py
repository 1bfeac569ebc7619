"""Which of a step's samples are accepted."""

from baton.engine.sequence import Chunk


def accepted_rows(chunks: list[Chunk], token_ids: list[int]) -> list[int]:
    """Each chunk has a row after its last token, and one after each draft.

    A row is accepted if every draft before it is what the row before that draft sampled.
    """
    rows, first = [], 0
    for chunk in chunks:
        rows.append(first)
        for row, draft in enumerate(chunk.drafts, first):
            if token_ids[row] != draft:
                break
            rows.append(row + 1)
        first += 1 + len(chunk.drafts)
    return rows
