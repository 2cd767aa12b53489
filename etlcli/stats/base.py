"""The shape of every statistic."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

from pydantic import BaseModel, ConfigDict

from etlcli.backends.column import Array, Column
from etlcli.store.workspace import Workspace


class Fit(BaseModel):
    """What was learnt. It is stored as JSON in the fitted workflow's manifest."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    @abstractmethod
    def identity(self) -> object:
        """JSON data that differs between fits, but not with the device or the order of summing."""


def rounded(number: Any) -> Any:
    """For `identity`: a float without the digits that depend on the device."""
    return f"{number + 0.0:.6g}" if isinstance(number, float) else number


class Finished[FitT: Fit](NamedTuple):
    fit: FitT
    ranks: Callable[[], list[Array]] | None = None
    """Of a vocabulary that was ranked in memory: for each run, the place that each of its positions now has, or -1."""
    spent: Sequence[str] = ()
    """The runs' spill files. They stay until the pass ends, as a cluster may have to finish again."""


class Accumulator(ABC):
    """Belongs to one task."""

    @abstractmethod
    def add(self, inputs: Sequence[Column], positions: Mapping[int, Array]) -> None:
        """A keyed statistic may be given `positions` for some inputs, to fill with a number for each value, or -1."""

    def memory(self) -> int:
        return 0

    def spill(self) -> None:  # noqa: B027
        """Move what `memory` counts to disk."""

    @abstractmethod
    def run(self) -> Sequence[Any]:
        """A summary of all that was added, which nothing changes afterwards. Straight after `spill` it is JSON data."""


class ShardedMerge(Protocol):
    """Lets several tasks share the merging of a statistic's runs."""

    def shards_of(self, run: Sequence[Any], count: int) -> Array | None: ...

    def shard(self, runs: Sequence[Sequence[Any]], shards: Sequence[Array | None], number: int) -> Any:
        """`shards` is what `shards_of` gave for each run."""


class Statistic[FitT: Fit](ABC):
    fit_type: type[FitT]
    keyed = False
    """Whether it tells values apart, so that they must be read exactly."""

    def pooled_with(self, other: Any) -> Self:
        """One statistic for the inputs of both. Raises EtlError if they do not go together."""
        raise NotImplementedError

    def could_give(self, fit: FitT) -> bool:
        """Whether a stored fit has the shape that ops rely on."""
        return True

    @abstractmethod
    def start(self, workspace: Workspace) -> Accumulator: ...

    @abstractmethod
    def finish(self, workspace: Workspace, runs: Sequence[Sequence[Any]], file_stem: str) -> Finished[FitT]:
        """Merge the runs. What is too large for JSON goes in a file in the fitted workflow's folder."""

    def merging(self, workspace: Workspace) -> ShardedMerge | None:
        return None

    def finish_from(
        self, workspace: Workspace, runs: Sequence[Sequence[Any]], shards: Sequence[Any], file_stem: str
    ) -> Finished[FitT]:
        """As `finish`, given any shards that `merging` has made."""
        return self.finish(workspace, runs, file_stem)
