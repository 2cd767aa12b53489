"""How much of the traffic a vocabulary's commonest keys take."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from etlcli.stats.vocabulary import Vocabulary
from etlcli.store.workspace import Workspace


@dataclass(frozen=True)
class Coverage:
    keys_by_count: list[tuple[int, int]]  # by falling count
    occurrences: int  # of all keys, kept or not
    is_cut: bool  # whether the fit left keys out

    @classmethod
    def of(cls, vocabulary: Vocabulary, workspace: Workspace) -> "Coverage":
        found = Counter[int]()
        for [column] in vocabulary.blocks(workspace, ["count"], range(vocabulary.size)):
            counts, keys = np.unique(workspace.backend.to_host(column.array), return_counts=True)
            found.update(dict(zip(counts.tolist(), keys.tolist(), strict=True)))
        return cls(
            sorted(found.items(), reverse=True),
            vocabulary.counted - vocabulary.missing_count,
            vocabulary.rare_count > 0,
        )

    @property
    def fitted_threshold(self) -> int:
        return self.keys_by_count[-1][0] if self.is_cut and self.keys_by_count else 1

    def keys_from(self, threshold: int) -> int:
        return sum(keys for count, keys in self.keys_by_count if count >= threshold)

    def traffic(self, kept: int) -> float:
        """The share of the fit's occurrences that so many keys take."""
        total = 0
        for count, keys in self.keys_by_count:
            total, kept = total + count * min(keys, kept), max(kept - keys, 0)
        return total / self.occurrences if self.occurrences else 1.0

    def new_traffic(self, threshold: int) -> float:
        """The share of new rows like the fit's that the keys from that count on would take.

        An occurrence is like a new one to the fit of all the others, where its key has one fewer (Good-Turing).
        """
        return self.traffic(self.keys_from(max(threshold, 1) + 1))

    def count_of(self, kept: int) -> int:
        """That of the last of so many keys."""
        for count, keys in self.keys_by_count:
            if (kept := kept - keys) <= 0:
                return count
        return 1
