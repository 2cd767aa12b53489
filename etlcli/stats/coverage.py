"""How much of the traffic a vocabulary's commonest keys take."""

from collections import Counter
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from etlcli.stats.vocabulary import Vocabulary
from etlcli.store.workspace import Workspace


@dataclass(frozen=True)
class Coverage:
    keys_by_count: list[tuple[int, int]]  # by falling count
    occurrences: int  # of all keys, kept or not

    @classmethod
    def of(cls, vocabulary: Vocabulary, workspace: Workspace) -> "Coverage":
        found = Counter[int]()
        for [column] in vocabulary.blocks(workspace, ["count"], range(vocabulary.size)):
            counts, keys = np.unique(workspace.backend.to_host(column.array), return_counts=True)
            found.update(dict(zip(counts.tolist(), keys.tolist(), strict=True)))
        return cls(sorted(found.items(), reverse=True), vocabulary.counted - vocabulary.missing_count)

    def keys_from(self, threshold: int) -> int:
        return sum(keys for count, keys in self.keys_by_count if count >= threshold)

    def traffic(self, kept: int) -> float:
        """The share of the fit's occurrences that so many keys take."""
        total = 0
        for count, keys in self.keys_by_count:
            total, kept = total + count * min(keys, kept), max(kept - keys, 0)
        return total / self.occurrences if self.occurrences else 1.0

    def new_traffic(self, kept: int) -> float:
        """The share of new rows like the fit's that they would take.

        An occurrence is like a new one to the fit of all the others, where its key has one fewer (Good-Turing).
        """
        left_out = self.occurrences - sum(count * keys for count, keys in self.keys_by_count)
        unstored = min(left_out, max(self.keys_by_count[-1][0] - 1, 1)) if self.keys_by_count else 0
        totals = zip(self.keys_by_count, accumulate(keys for _, keys in self.keys_by_count), strict=True)
        rival = next((count for (count, _), total in totals if total > kept), unstored)  # the first key left out
        above, sure = self.keys_from(rival + 1), self.traffic(self.keys_from(rival + 2))
        # A cut among keys of one count keeps only some of those that fall to it.
        tied = self.keys_from(rival) - above + (left_out if rival == 1 else 0)
        return sure + (self.traffic(above) - sure) * (kept - above) / max(tied, 1)
