# A two-tower retriever on MovieLens. `--only movie,genres,year` encodes the catalogue for the item tower.
tables:
  movies: {path: movies.csv}
nodes:
  pairs:
    columns: [userId, movieId]
    ops:
      - Filter: {where: "rating >= 3.5", when: [train, eval]}
      - NegativeSample: {user: userId, item: movieId, n: 4, strategy: popularity, power: 0.75}
  label: {from: [pairs], columns: [label]}
  user: {from: [pairs], columns: [userId], ops: [Categorify], tags: [user_id]}
  # The table's order gives the ids, so a movie that nobody has rated has one too.
  movie: {from: [pairs], columns: [movieId], ops: [Categorify: {vocabs: {movieId: movies}}], tags: [item_id]}
  joined:
    from: [pairs]
    columns: [movieId]
    ops: [JoinExternal: {df_ext: movies, on: movieId}]
  genres:
    from: [joined]
    columns: [genres]
    ops: [SplitString: {sep: "|"}, Categorify]
    tags: [item]
  year:
    from: [joined]
    ops:
      - Compute: {name: year, expr: 'try_cast(regexp_extract(title, ''\((\d{4})\)\s*$'', 1) AS int)'}
      - Bucketize: {quantiles: 10}
    tags: [item]
output: [user, movie, genres, year, label]
