"""Column names that differ only in letter case."""

from collections import Counter
from collections.abc import Iterable, Sequence


class Spelling:
    """Spells each file's names as the workflow does, or else as the first file that has them."""

    def __init__(self, sought: Iterable[str]) -> None:
        self._sought = list(sought)
        self._known: dict[str, dict[str, None]] = {}
        self._add(self._sought)

    def of(self, names: Sequence[str]) -> list[str]:
        alike, spelt = Counter(map(str.casefold, names)), []
        for name in names:
            known = self._known.get(name.casefold(), {})
            spelt.append(next(iter(known)) if len(known) == alike[name.casefold()] == 1 else name)
        self._add(spelt)
        return spelt

    def misses(self, names: Sequence[str]) -> bool:
        """Whether a name that the workflow asks for is neither among these nor a struct of them."""
        offered = {".".join(x.casefold().split(".")[: depth + 1]) for x in names for depth in range(x.count(".") + 1)}
        return any(name.casefold() not in offered for name in self._sought)

    def _add(self, names: Iterable[str]) -> None:
        for name in names:
            self._known.setdefault(name.casefold(), {})[name] = None
