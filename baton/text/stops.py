"""Finds a request's stop strings in text that arrives in pieces."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from operator import itemgetter

# A special token that the text leaves out is matched as two surrogates, which no decoded text holds.
_PLACEHOLDERS = re.compile("[\ud800-\udfff]")


class StopStrings:
    """Holds back text that may turn out to begin one."""

    def __init__(self, stops: Sequence[str], *, keep: bool) -> None:
        self.found: str | None = None
        self.are_active = True
        self._stops, self._keep = stops, keep
        self._patterns = sorted((stop, stop) for stop in stops)
        self._with_placeholders: dict[str, str] = {}
        self._held = ""

    def push(self, new: str) -> str:
        """The text that is now known to come before any stop."""
        if self.found:
            return ""
        text, held = self._held + new, len(self._held)
        if self.are_active:
            # Only a stop that ends in the new text counts: one that ended earlier came before min_tokens.
            starts = [(text.find(pattern, max(0, held - len(pattern) + 1)), stop) for pattern, stop in self._patterns]
            if found := [each for each in starts if each[0] >= 0]:
                (start, self.found), self._held = min(found), ""
                return self._shown(text[:start]) + self.found * self._keep
        # A start that is ruled out is not held, so each is tried about once, however many stops there are.
        cut = next((start for start in range(len(text)) if self._begins_a_stop(text[start:])), len(text))
        self._held = text[cut:]
        return self._shown(text[:cut])

    def flush(self) -> str:
        """The held text, once it can no longer become a stop."""
        held, self._held = self._held, ""
        return self._shown(held)

    def occur_in(self, text: str) -> bool:
        return self.are_active and any(stop in text for stop in self._stops)

    def meet_tag(self, tag: str) -> None:
        """A tag around reasoning is not content, so only a stop that names it ends the answer there."""
        if self.are_active and not self.found:
            self.found = next((stop for stop in self._stops if stop.strip() == tag), None)

    def placeholder(self, token_id: int, spelling: str) -> str:
        """What to push for a special token that the text leaves out. It is nothing unless a stop spells the token."""
        if not (stops := [stop for stop in self._stops if spelling in stop]):
            return ""
        placeholder = chr(0xD800 + token_id // 1024) + chr(0xDC00 + token_id % 1024)
        patterns = self._with_placeholders
        patterns |= {stop: patterns.get(stop, stop).replace(spelling, placeholder) for stop in stops}
        self._patterns = sorted(
            {(pattern, stop) for stop in self._stops for pattern in (stop, patterns.get(stop, stop))}
        )
        return placeholder

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_right(self._patterns, text, key=itemgetter(0))
        return index < len(self._patterns) and self._patterns[index][0].startswith(text)

    def _shown(self, text: str) -> str:
        return _PLACEHOLDERS.sub("", text) if self._with_placeholders else text
