"""TensorFlow's own writer, over rows that are transformed and in memory already: FOLDER ROWS"""

import sys
import time

import pyarrow.dataset as ds
import tensorflow as tf

table = ds.dataset(sys.argv[1]).head(int(sys.argv[2]))
kinds = ["float_list" if dtype == "float" else "int64_list" for dtype in table.schema.types]
columns = table.to_pydict()
# Filling one message again is several times as fast as building a Feature for each value.
example = tf.train.Example()
values = [getattr(example.features.feature[name], kind).value for name, kind in zip(columns, kinds, strict=True)]
for each in values:
    each.append(0)
start = time.perf_counter()
with tf.io.TFRecordWriter(f"{sys.argv[1]}/peer.tfrecord") as writer:
    for row in zip(*columns.values(), strict=True):
        for each, value in zip(values, row, strict=True):
            each[0] = value
        writer.write(example.SerializeToString())
print(f"work_seconds={time.perf_counter() - start}")
