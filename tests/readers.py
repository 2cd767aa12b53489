"""Readers of what cannot be installed, written from its source. They use nothing of etl.

HugeCTR (v25.03): metadata.cpp, file_list.hpp, add_input.cpp, dataframe_container.cu, parquet_data_reader_worker.cpp,
multi_hot/split_batch.cu, model_compile.cpp and the pybind wrappers. HPS (v24.06): inference_utils.cpp and
embedding_cache.cpp. HierarchicalKV: merlin_localfile.hpp, types.cuh and merlin_hashtable.cuh.
distributed-embeddings: dist_model_parallel.py. SOK: distributed_variable.py and dynamic_variable.py.
"""

import json
import struct
from collections import OrderedDict
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq


class Hugectr:
    """Stands in for the module, with its constructors' names and defaults."""

    DataReaderType_t = SimpleNamespace(Parquet="Parquet", RawAsync="RawAsync")
    Check_t = SimpleNamespace(Non="Non", Sum="Sum")

    def CreateSolver(batchsize=2048, i64_input_key=False, use_embedding_collection=False):
        return SimpleNamespace(**locals())

    def AsyncParam(num_threads, num_batches_per_thread, *, shuffle, multi_hot_reader=True, is_dense_float=True):
        return SimpleNamespace(**locals())

    def DataReaderParams(
        data_reader_type,
        source,
        *,
        eval_source,
        check_type,
        num_samples=0,
        eval_num_samples=0,
        slot_size_array=(),
        async_param=None,
    ):
        return SimpleNamespace(**locals())

    def DataReaderSparseParam(top_name, nnz_per_slot, is_fixed_length, slot_num):
        assert 0 < slot_num == len(nnz_per_slot)
        return SimpleNamespace(**locals())

    def Input(label_dim, label_name, dense_dim, dense_name, data_reader_sparse_param_array):
        return SimpleNamespace(**locals())

    def EmbeddingTableConfig(name, max_vocabulary_size, ev_size):
        return SimpleNamespace(**locals())


def hugectr_rows(solver, reader, layer, source="source"):
    """Each row as the model gets it: labels, dense values, and a list of keys for each slot."""
    params = layer.data_reader_sparse_param_array
    if solver.use_embedding_collection:
        assert all(param.slot_num == 1 for param in params)
    slots = [(nnz, param.is_fixed_length or nnz == 1) for param in params for nnz in param.nnz_per_slot]
    key_bytes = 8 if solver.i64_input_key else 4
    if reader.data_reader_type == "RawAsync":
        assert reader.async_param.multi_hot_reader and reader.async_param.is_dense_float
        assert (solver.use_embedding_collection or len(params) == 1) and layer.label_dim and layer.dense_dim
        return list(_raw_rows(getattr(reader, source), layer, [nnz for nnz, _ in slots], key_bytes))
    offsets = [*accumulate(reader.slot_size_array[:-1], initial=0), *[0] * len(slots)]
    assert max(offsets) < 1 << 8 * key_bytes
    return list(_parquet_rows(getattr(reader, source), layer, slots, offsets, key_bytes))


def _raw_rows(path, layer, hotness, key_bytes):
    head = layer.label_dim + layer.dense_dim
    layout = f"<{layer.label_dim}i{layer.dense_dim}f{sum(hotness)}{'I' if key_bytes == 4 else 'q'}"
    for values in struct.iter_unpack(layout, Path(path).read_bytes()):
        keys = [
            list(values[end - n : end])
            for n, end in zip(hotness, list(accumulate(hotness, initial=head))[1:], strict=True)
        ]
        yield list(map(float, values[: layer.label_dim])), list(values[layer.label_dim : head]), keys


def _parquet_rows(listing, layer, slots, offsets, key_bytes):
    count, *lines = Path(listing).read_text().split("\n")
    paths = lines[: int(count)]
    assert paths and all(path.endswith(".parquet") for path in paths)
    metadata = json.loads(Path(paths[0]).with_name("_metadata.json").read_text())
    stated = {entry["file_name"].rpartition("/")[2]: entry["num_rows"] for entry in metadata["file_stats"]}
    labels, conts, cats = (sorted(x["index"] for x in metadata[key]) for key in ("labels", "conts", "cats"))
    for path in paths:
        footer, table = pq.read_metadata(path), pq.read_table(path)
        assert stated[Path(path).name] == len(table) > 0
        for group in map(footer.row_group, range(footer.num_row_groups)):
            encodings = {x for i in range(group.num_columns) for x in group.column(i).encodings}
            assert group.num_rows and encodings <= {"PLAIN", "RLE", "RLE_DICTIONARY", "PLAIN_DICTIONARY"}
        for i in labels + conts + cats:
            element = getattr(table[i].type, "value_type", table[i].type)
            assert (
                element == pa.float32()
                if i not in cats
                else pa.types.is_integer(element) and element.bit_width == 8 * key_bytes
            )
        for row in zip(*(table[i].to_pylist() for i in labels + conts + cats), strict=True):
            cells = [cell if isinstance(cell, list) else [cell] for cell in row]
            assert not any(None in cell for cell in cells)
            numbers = [x for cell in cells[: len(labels + conts)] for x in cell]
            assert len(numbers) == layer.label_dim + layer.dense_dim
            keys = cells[len(labels + conts) :]
            assert all(len(x) == nnz if fixed else len(x) <= nnz for x, (nnz, fixed) in zip(keys, slots, strict=True))
            moved = [
                [(key + offset) % (1 << 8 * key_bytes) for key in x] for x, offset in zip(keys, offsets, strict=False)
            ]
            yield numbers[: layer.label_dim], numbers[layer.label_dim :], moved


def _crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc ^ 0xFFFFFFFF


assert _crc32c(b"123456789") == 0xE3069283  # the standard's check value


def _varints(data, at=0):
    while at < len(data):
        value = shift = 0
        while True:
            value, shift, at = value | (data[at] & 127) << shift, shift + 7, at + 1
            if data[at - 1] < 128:
                break
        yield value, at


def _fields(data):
    """Of a message whose fields all have a length."""
    at = 0
    while at < len(data):
        assert data[at] & 7 == 2
        number, (length, at) = data[at] >> 3, next(_varints(data, at + 1))
        assert at + length <= len(data)
        yield number, data[at : at + length]
        at += length


def tfrecord_rows(content):
    """By the format's definition. tests/consumers reads the same with TensorFlow."""

    def checked(start, end):
        crc = _crc32c(content[start:end])
        assert struct.unpack_from("<I", content, end)[0] == ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
        return content[start:end]

    at = 0
    while at < len(content):
        [length] = struct.unpack("<Q", checked(at, at + 8))
        [(_, features)], row, at = _fields(checked(at + 12, at + 12 + length)), {}, at + 16 + length
        for _, entry in _fields(features):
            (_, name), (_, feature) = _fields(entry)
            [(kind, listed)] = _fields(feature)
            values = [value for _, value in _fields(listed)]
            if kind == 2:
                values = [x for [x] in struct.iter_unpack("<f", b"".join(values))]
            elif kind == 3:
                values = [x - (x >> 63 << 64) for x, _ in _varints(b"".join(values))]
            row[name.decode()] = values
        yield row


def hps_cache_sizes(config, rows):
    """The keys that each table's cache holds, given the rows of its trained files."""
    assert config["supportlonglong"] is True
    [model] = config["models"]
    lists = [
        "sparse_files",
        "embedding_vecsize_per_table",
        "maxnum_catfeature_query_per_table_per_sample",
        "default_value_for_each_table",
        "embedding_table_names",
    ]
    assert {len(model[name]) for name in lists} == {len(rows)} and model["deployed_device_list"] and model["gpucache"]
    [share] = struct.unpack("f", struct.pack("f", model["gpucacheper"]))
    if model["embedding_cache_type"] == "uvm":
        return [int(share * count) for count in rows]
    return [(max(int(share * count), 64) + 63) // 64 * 64 for count in rows]


def lru_hit_rate(warm_up, keys, size):
    """With HPS's sets of 64 keys."""
    sets, hits = [OrderedDict() for _ in range(size // 64)], 0
    for i, key in enumerate([*warm_up, *keys]):
        held = sets[(key * 0x9E3779B97F4A7C15 >> 40) % len(sets)]
        hits += key in held and i >= len(warm_up)
        held[key] = None
        held.move_to_end(key)
        if len(held) > 64:
            held.popitem(last=False)
    return hits / len(keys)


def hkv_entries(folder, options):
    keys, scores = (
        [x for [x] in struct.iter_unpack("<Q", (folder / name).read_bytes())] for name in ("keys", "scores")
    )
    capacity, bucket = options["max_capacity"], options["max_bucket_size"]
    assert bucket.bit_count() == capacity.bit_count() == 1 and bucket <= options["init_capacity"] <= capacity
    assert len(set(keys)) == len(keys) == len(scores) <= capacity / 2
    assert not any(key & 0xFFFFFFFFFFFFFFFC == 0xFFFFFFFFFFFFFFFC for key in keys)
    return dict(zip(keys, scores, strict=True))


def tfde_weights(embeddings, gpus, strategy, column_slice_threshold, input_table_map, gpu_embedding_size=None):
    """The weights on each GPU."""
    assert strategy == "memory_optimized" and set(input_table_map) == set(range(len(embeddings)))
    pieces = []
    for number, table in enumerate(embeddings):
        size, count = table["input_dim"] * table["output_dim"], 1
        while size > column_slice_threshold:
            size, count = size / 2, count * 2
        count = min(count, gpus, table["output_dim"])
        pieces += [(table["input_dim"] * len(range(i, table["output_dim"], count)), number) for i in range(count)]
    ranks = [{} for _ in range(gpus)]
    for size, number in sorted(pieces, reverse=True):
        emptiest = min(ranks, key=lambda rank: sum(rank.values()))
        emptiest[number] = emptiest.get(number, 0) + size
    assert all(ranks), "every worker needs a slice"
    limit = float("inf") if gpu_embedding_size is None else gpu_embedding_size
    return [max((total for total in accumulate(sorted(rank.values())) if total <= limit), default=0) for rank in ranks]
