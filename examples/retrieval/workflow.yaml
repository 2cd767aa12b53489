# The next movie that a user watches, from the 20 before it.
nodes:
  movie: {columns: [movieId], ops: [Categorify], tags: [item_id]}
  raw: {columns: [userId, timestamp]}
  watched:
    from: [movie, raw]
    ops:
      - Window: {by: userId, order: timestamp, limit: 20, aggs: {movieId: list}}
      - Rename: {name: watched}
    tags: [user]
output: [watched, movie]
