"""Finding stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopFinder:
    """Passes text on, but holds back an ending that may be the start of a stop string."""

    def __init__(self, stops: Sequence[str], include_stop: bool = False) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""

    def add(self, text: str, may_stop: bool = True) -> tuple[str, str | None]:
        """The text that is now certain, and the stop string that `text` completed: of several, the first to begin."""
        if not self._stops:
            return text, None
        window, self._held = self._held + text, ""
        if may_stop:
            # A stop string that ended before `text` did so while the text could not stop.
            fresh = len(window) - len(text)
            found = [(window.find(stop, max(0, fresh - len(stop) + 1)), len(stop), stop) for stop in self._stops]
            if matches := [match for match in found if match[0] >= 0]:
                start, length, stop = min(matches)
                return window[: start + length if self._include_stop else start], stop
        certain = min(start_of_unfinished(stop, window) for stop in self._stops)
        self._held = window[certain:]
        return window[:certain], None

    def flush(self) -> str:
        """The held text, once no more will come."""
        held, self._held = self._held, ""
        return held


def start_of_unfinished(stop: str, text: str) -> int:
    """Where the longest ending of `text` that more text could make into `stop` begins; `len(text)` if none could."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
