"""What the model of `etl export triton` runs, inside Triton's Python backend."""

import json
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from etlcli.backends.column import Array
from etlcli.errors import EtlError
from etlcli.online.coercion import as_list
from etlcli.online.transformer import Transformer
from etlcli.serving.tensors import LENGTH, MISSING, Tensors
from etlcli.workflow.fitted import load_fitted

SETTINGS_FILE = "settings.json"


class TritonModel:
    def __init__(self, folder: str) -> None:
        settings = json.loads(Path(folder, SETTINGS_FILE).read_text())
        self._tensors = Tensors(Transformer(load_fitted(f"{folder}/workflow"), settings["only"]))
        self._tensors.transformer.warm_up()
        self._outputs: list[dict[str, Any]] = settings["outputs"]

    def answers(self, requests: Sequence[Mapping[str, Array]]) -> list[dict[str, Array] | str]:
        """For each request its tensors, or what is wrong with it. Where it changes nothing, they go together."""
        if len(requests) > 1 and self._tensors.transformer.is_row_wise:
            try:
                return self._together(requests)
            except EtlError:
                pass  # It must fail only the request that has it.
        return list(map(self._alone, requests))

    def _alone(self, request: Mapping[str, Array]) -> dict[str, Array] | str:
        try:
            return self._for_model(self._tensors.answer(self._tensors.fields_of(request)))
        except EtlError as error:
            return str(error)

    def _together(self, requests: Sequence[Mapping[str, Array]]) -> list[dict[str, Array] | str]:
        each = list(map(self._tensors.fields_of, requests))
        counts = [{len(values) for values in fields.values()} for fields in each]
        if any(len(count) != 1 for count in counts):
            raise EtlError("a request has inputs of different lengths")
        whole = self._tensors.answer({name: _joined([fields[name] for fields in each]) for name in each[0]})
        edges = accumulate((count.pop() for count in counts), initial=0)
        return [self._for_model(_rows(whole, start, end)) for start, end in pairwise(edges)]

    def _for_model(self, tensors: Mapping[str, Array]) -> dict[str, Array]:
        def output(sources: list[str], dtype: str, is_flat: bool) -> Array:
            matrix = np.concatenate([tensors[source] for source in sources], axis=1).astype(dtype, copy=False)
            return matrix[:, 0] if is_flat else matrix

        return {each["name"]: output(each["sources"], each["dtype"], each["is_flat"]) for each in self._outputs}


def _joined(parts: list[Any]) -> Any:
    if all(type(part) is np.ndarray for part in parts):
        return np.concatenate(parts)
    return [value for part in parts for value in as_list(part)]


def _rows(tensors: Mapping[str, Array], start: int, end: int) -> dict[str, Array]:
    """Lists are padded as they would be alone, so an answer does not depend on its neighbours."""
    own = {name: values[start:end] for name, values in tensors.items()}
    for name in (name for name in tensors if name + LENGTH in tensors):
        longest = max(own[name + LENGTH].max(initial=0), 1)
        own |= {each: own[each][:, :longest] for each in (name, name + MISSING) if each in own}
    return own
