"""Cuts columns into batches of each framework's tensors. Columns are handed over whole, and batches are views."""

from collections.abc import Iterator, Sequence
from importlib import import_module
from itertools import pairwise
from typing import Any, ClassVar, Literal

import numpy as np

from etlcli.backends import columns
from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Column
from etlcli.errors import EtlError
from etlcli.fields import Field, Tag
from etlcli.io.model_inputs import ModelInputs
from etlcli.store.parcels import Block

FrameworkName = Literal["numpy", "torch", "torchrec", "tensorflow", "jax"]

_VIEWS_AT_ONCE = 16

Cut = tuple[Array, list[int]]
"""An array, and where along its first axis the batches start and end."""


class Arrays:
    """NumPy's, or on a GPU CuPy's. A batch is the features by name and the targets, as in Merlin Dataloader."""

    modules: ClassVar[list[str]] = []

    def __init__(self, backend: Backend, fields: Sequence[Field]) -> None:
        self._backend, self._fields = backend, fields
        try:
            self._libraries: list[Any] = list(map(import_module, self.modules))
        except ImportError as error:
            raise EtlError(f"{error}; install {self.modules[-1].partition('.')[0]} beside etl") from None

    def batches(self, block: Block, edges: list[int]) -> Iterator[Any]:
        """`edges` go from 0 to the block's rows. The arrays are ready on return, and only views are left to make."""
        groups = list[dict[str, Cut]]([{}, {}])
        for field, column in zip(self._fields, block, strict=True):
            groups[Tag.TARGET in field.tags] |= self._cuts(field, column, edges)
        pieces = iter(self._pieces([(name, *cut) for group in groups for name, cut in group.items()]))
        features, targets = ({name: next(pieces) for name in group} for group in groups)

        def by_batch(named: dict[str, Iterator[Any]]) -> Iterator[dict[str, Any]]:
            each = zip(*named.values(), strict=True) if named else [()] * (len(edges) - 1)
            return (dict(zip(named, tensors, strict=True)) for tensors in each)

        labels = next(iter(targets.values())) if len(targets) == 1 else (x or None for x in by_batch(targets))
        return zip(by_batch(features), labels, strict=True)

    def _cuts(self, field: Field, column: Column, edges: list[int]) -> dict[str, Cut]:
        if column.lists is None:
            return {field.name: (column.array, edges)}
        if field.width is not None:
            return {field.name: (column.array.reshape(edges[-1], field.width), edges)}
        backend, offsets = self._backend, column.lists.offsets
        starts = offsets[on_device := backend.to_device(np.array(edges))]
        # Each batch has one more offset than rows, and its first is 0.
        ends = on_device + backend.xp.arange(len(edges))
        own = offsets[backend.runs(ends, on_device[:-1], 1)] - backend.runs(ends, starts[:-1], 0)
        return {
            f"{field.name}__values": (column.array, backend.to_host(starts).tolist()),
            f"{field.name}__offsets": (own.astype(np.int32), [edge + i for i, edge in enumerate(edges)]),
        }

    def _pieces(self, cuts: Sequence[tuple[str, Array, list[int]]]) -> list[Iterator[Any]]:
        lent = self._backend.lent([self._typed(name, array) for name, array, _ in cuts])
        return [self._views(self._tensor(array), edges) for array, (_, _, edges) in zip(lent, cuts, strict=True)]

    def _views(self, tensor: Any, edges: list[int]) -> Iterator[Any]:
        """A few at a time: thousands that wait their turn would keep Python's collector busy."""
        for first in range(0, len(edges) - 1, _VIEWS_AT_ONCE):
            some = edges[first : first + _VIEWS_AT_ONCE + 1]
            yield from self._split(tensor, some)

    def _typed(self, name: str, array: Array) -> Array:
        return array

    def _tensor(self, array: Array) -> Any:
        return array

    def _split(self, tensor: Any, edges: list[int]) -> Sequence[Any]:
        return [tensor[start:end] for start, end in pairwise(edges)]


class Torch(Arrays):
    modules: ClassVar[list[str]] = ["torch"]

    def _tensor(self, array: Array) -> Any:
        return self._libraries[0].from_dlpack(array)

    def _split(self, tensor: Any, edges: list[int]) -> Sequence[Any]:
        return tensor.tensor_split(edges)[1:-1]


class TensorFlow(Arrays):
    modules: ClassVar[list[str]] = ["tensorflow"]

    def _typed(self, name: str, array: Array) -> Array:
        """TensorFlow keeps int32 on the host, and its sparse and ragged tensors take int64."""
        return array.astype(np.int64) if array.dtype.kind in "iu" and array.itemsize < 8 else array

    def _tensor(self, array: Array) -> Any:
        tf = self._libraries[0]
        if not isinstance(array, np.ndarray):
            return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
        with tf.device("CPU"):  # Host memory that it borrowed would have to be aligned to 64 bytes.
            return tf.convert_to_tensor(array)

    def _split(self, tensor: Any, edges: list[int]) -> Sequence[Any]:
        with self._libraries[0].device(tensor.device):
            return self._libraries[0].split(tensor[edges[0] : edges[-1]], np.diff(edges))


class Jax(Arrays):
    modules: ClassVar[list[str]] = ["jax"]

    def _typed(self, name: str, array: Array) -> Array:
        """By default JAX has no 64-bit types, and would wrap such integers without a word."""
        narrow = array.astype(self._libraries[0].dtypes.canonicalize_dtype(array.dtype), copy=False)
        if narrow.dtype != array.dtype and array.dtype.kind in "iu" and (narrow != array).any():
            raise EtlError(f'"{name}" has values beyond 32 bits; set jax_enable_x64, or leave it out of `columns`')
        return narrow

    def _split(self, tensor: Any, edges: list[int]) -> Sequence[Any]:
        """JAX would compile a slice for each size, and copy it."""
        return list(map(self._libraries[0].dlpack.from_dlpack, super()._split(tensor, edges)))


class TorchRec(Torch):
    """A batch is TorchRec's own: a matrix of dense features, a KeyedJaggedTensor and the labels."""

    modules: ClassVar[list[str]] = ["torch", "torchrec", "torchrec.datasets.utils"]

    def __init__(self, backend: Backend, fields: Sequence[Field]) -> None:
        super().__init__(backend, fields)
        self._inputs = ModelInputs.of(fields)
        for field in (x for x in self._inputs.labels + self._inputs.dense if x.width is None):
            raise EtlError(
                f'TorchRec takes only slots as ragged lists, and those of "{field.name}" can differ in length; '
                "pad them with ListSlice, or if they never do, say so with ValueCount"
            )

    def batches(self, block: Block, edges: list[int]) -> Iterator[Any]:
        (labels, dense, slots, _), rows = self._inputs, edges[-1]
        named = {field.name: column for field, column in zip(self._fields, block, strict=True)}

        def matrix(fields: list[Field]) -> Array:
            return columns.side_by_side(self._backend, [named[x.name].array for x in fields], rows, np.dtype("float32"))

        is_plain = len(labels) == 1 and not labels[0].is_list
        values, lengths, sizes = self._jagged([named[field.name] for field in slots], edges)
        cuts = [
            ("dense", matrix(dense), edges),
            ("labels", named[labels[0].name].array if is_plain else matrix(labels), edges),
            ("values", values, [0, *sizes.sum(axis=1).cumsum().tolist()]),
            ("lengths", lengths, [len(slots) * edge for edge in edges]),
        ]
        _, torchrec, utils = self._libraries
        keys = [field.name for field in slots]
        # With `length_per_key`, TorchRec need not fetch the lengths from the GPU.
        return (
            utils.Batch(x, torchrec.KeyedJaggedTensor(keys, ids, lengths=counts, stride=len(x), length_per_key=each), y)
            for x, y, ids, counts, each in zip(*self._pieces(cuts), sizes.tolist(), strict=True)
        )

    def _jagged(self, slots: list[Column], edges: list[int]) -> tuple[Array, Array, Array]:
        """The ids and the lists' lengths, batch by batch and then slot by slot; and the ids in each of those runs."""
        backend, xp, rows = self._backend, self._backend.xp, edges[-1]
        on_device, ones = backend.to_device(np.array(edges)), xp.ones(rows, np.int32)
        starts = [edges if x.lists is None else backend.to_host(x.lists.offsets[on_device]).tolist() for x in slots]

        def interleaved(arrays: list[Array], cuts: list[list[int]]) -> Array:
            runs = (x[at[i] : at[i + 1]] for i in range(len(edges) - 1) for x, at in zip(arrays, cuts, strict=True))
            dtype = np.result_type(np.int32, *(array.dtype for array in arrays))
            return xp.concatenate([ones[:0].astype(dtype), *runs], out=backend.empty(sum(map(len, arrays)), dtype))

        if any(x.lists for x in slots):
            sizes = [ones if x.lists is None else xp.diff(x.lists.offsets) for x in slots]
            lengths = interleaved(sizes, [edges] * len(slots))
        else:
            (lengths := backend.empty(rows * len(slots), ones.dtype)).fill(1)
        ids = [x.array.astype(np.int64 if x.array.itemsize == 8 else np.int32, copy=False) for x in slots]
        return interleaved(ids, starts), lengths, np.diff(np.array(starts, np.int64).reshape(-1, len(edges))).T


FRAMEWORKS: dict[FrameworkName, type[Arrays]] = {
    "numpy": Arrays,
    "torch": Torch,
    "torchrec": TorchRec,
    "tensorflow": TensorFlow,
    "jax": Jax,
}
