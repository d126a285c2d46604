"""Finds a marker, such as a stop string, in text that comes piece by piece."""

from collections.abc import Sequence


class Splitter:
    """Lets the text before the first marker through. It keeps what may yet become one, and all from the marker on."""

    def __init__(self, markers: Sequence[str]) -> None:
        self.markers, self.kept, self.has_found = markers, "", False

    def add(self, piece: str) -> str:
        text = self.kept + piece
        end = 0 if self.has_found else self._find(text)
        self.kept = text[end:]
        return text[:end]

    def _find(self, text: str) -> int:
        if starts := [text.index(marker) for marker in self.markers if marker in text]:
            self.has_found = True
            return min(starts)
        may_begin = (i for i in range(len(text)) if any(marker.startswith(text[i:]) for marker in self.markers))
        return next(may_begin, len(text))


class JsonSplitter(Splitter):
    """Its marker is a brace at the very start of the text."""

    def __init__(self) -> None:
        super().__init__(["{"])

    def _find(self, text: str) -> int:
        first = text.lstrip()[:1]
        self.has_found = first in self.markers
        if first and not self.has_found:
            self.markers = []
        return 0 if self.markers else len(text)
