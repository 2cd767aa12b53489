"""The shape of every statistic."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ConfigDict

from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Column


class Fit(BaseModel):
    """What was learnt. It is stored as JSON in the fitted workflow's manifest."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    @abstractmethod
    def identity(self) -> object:
        """JSON data that differs between fits, but not with the device or the order of summing."""


FitT = TypeVar("FitT", bound=Fit)


class Accumulator(ABC):
    """Belongs to one task."""

    @abstractmethod
    def add(self, column: Column, positions: Array | None) -> None:
        """A keyed statistic may be given `positions`, to fill with each value's place in its run's `values`, or -1."""

    @abstractmethod
    def run(self) -> Any:
        """A summary of all that was added, which nothing changes afterwards."""


class Statistic(ABC, Generic[FitT]):
    keyed = False
    """Whether it tells values apart, so that they must be read exactly."""

    @abstractmethod
    def start(self, backend: Backend) -> Accumulator: ...

    @abstractmethod
    def finish(self, backend: Backend, runs: Sequence[Any], folder: Path, file_stem: str) -> FitT:
        """Merge the runs. What is too large for JSON goes in a file in the fitted workflow's `folder`."""
