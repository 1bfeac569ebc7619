"""Finds a request's stop strings in text that arrives in pieces."""

import re
from collections.abc import Sequence

from baton.text.scanner import start_of_partial_match

# A special token that the text leaves out is matched as two surrogates, which no decoded text holds.
_PLACEHOLDERS = re.compile("[\ud800-\udfff]")


class StopStrings:
    """Holds back text that may turn out to begin one."""

    def __init__(self, stops: Sequence[str], *, keep: bool) -> None:
        self.found: str | None = None
        self.are_active = True
        self._stops, self._keep = stops, keep
        self._patterns = [(stop, stop) for stop in stops]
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
        cut = min(start_of_partial_match(text, pattern) for pattern, _ in self._patterns)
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
        self._patterns[len(self._stops) :] = [(pattern, stop) for stop, pattern in patterns.items()]
        return placeholder

    def _shown(self, text: str) -> str:
        return _PLACEHOLDERS.sub("", text) if self._with_placeholders else text
