tables: {items: items.csv, prices: prices.csv, words: words.csv}
nodes:
  rows: {ops: [NegativeSample: {user: user, item: item, label: clicked, strategy: popularity}]}
  numbers:
    from: [rows]
    columns: [price]
    ops: [FillMedian, Normalize, Rename: {name: scaled}]
  range: {from: [rows], columns: [price], ops: [NormalizeMinMax, Rename: {name: ranged}]}
  robust: {from: [rows], columns: [price], ops: [RobustScale, Rename: {name: robust}]}
  bucket: {from: [rows], columns: [price], ops: [Bucketize: {quantiles: 3}, Rename: {name: bucket}]}
  narrow: {from: [rows], columns: [views], ops: [ReduceDtypeSize]}
  age: {from: [rows], columns: [time], ops: [Recency: {unit: s, per: hour}]}
  ids: {from: [rows], columns: [user], ops: [Categorify: {freq_threshold: 3, num_buckets: 2}, DropLowCardinality, Rename: {name: user_id}]}
  listed: {from: [rows], columns: [item], ops: [Categorify: {vocabs: {item: items}}, Rename: {name: item_id}]}
  pair: {from: [rows], columns: [[user, item]], ops: [Categorify: {encode_type: combo}]}
  tags: {from: [rows], columns: [tags], ops: [SplitString: {sep: "|"}, Categorify, ValueCount]}
  counts: {from: [rows], columns: [item], ops: [CountEncode]}
  rate: {from: [rows], columns: [item], ops: [TargetEncoding: {target: clicked}]}
  means: {from: [rows], columns: [user], ops: [JoinGroupby: {cont_cols: price, stats: [count, mean]}]}
  alike: {from: [rows], columns: [[item, last_item]], ops: [ColumnSimilarity: {left_features: words}]}
  keys: {from: [rows], columns: [user, item, clicked]}
  all: {from: [keys, numbers, range, robust, bucket, narrow, age, ids, listed, pair, tags, counts, rate, means, alike]}
  joined:
    from: [all]
    ops: [JoinExternal: {df_ext: items, on: item}, JoinExternal: {df_ext: prices, on: item, asof: time}]
output: [joined]
