# Whether a user likes a movie, from MovieLens's ratings.
tables:
  movies: {path: movies.csv}
nodes:
  label:
    ops: [Compute: {name: liked, expr: "rating >= 4"}, Cast: {dtype: int8}]
    tags: [target, binary]
  user: {columns: [userId], ops: [Categorify], tags: [user_id]}
  movie: {columns: [movieId], ops: [Categorify: {freq_threshold: 3}], tags: [item_id]}
  joined:
    columns: [movieId]
    ops: [JoinExternal: {df_ext: movies, on: movieId}]
  genres:
    from: [joined]
    columns: [genres]
    ops: [SplitString: {sep: "|"}, Categorify]
    tags: [item]
  time: {columns: [timestamp], ops: [Normalize], tags: [context]}
output: [label, time, user, movie, genres]
