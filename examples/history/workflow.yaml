# What was known of a user and a movie just before each rating. No row sees itself or anything later.
nodes:
  label:
    ops: [Compute: {name: liked, expr: "rating >= 4"}, Cast: {dtype: int8}]
    tags: [target, binary]
  movie: {columns: [movieId], ops: [Categorify], tags: [item_id]}
  raw: {exclude: [movieId]}
  # These lists hold the ids of `movie`, so the two can share an embedding table.
  recent:
    from: [movie, raw]
    ops:
      - Window: {by: userId, order: timestamp, limit: 20, aggs: {movieId: list}}
      - ListSlice: {start: -20, pad: true, pad_side: left}
    tags: [user]
  activity:
    ops:
      - Window: {by: userId, order: timestamp, over: 30d, unit: s, aggs: {rating: [count, mean, time_since]}, suffix: _30d}
      - FillMedian
      - LogOp
      - Normalize
    tags: [user]
  reputation:
    ops:
      # Ratings reach the feature store an hour late, so training must not see them sooner.
      - Window: {by: movieId, order: timestamp, gap: 1h, unit: s, aggs: {rating: mean}, suffix: _of_movie}
      - FillMedian: {add_binary_cols: true}
    tags: [item]
output: [label, movie, recent, activity, reputation]
