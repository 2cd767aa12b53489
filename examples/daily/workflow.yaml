# Users and movies, with room for those that later days bring.
nodes:
  label:
    ops: [Compute: {name: liked, expr: "rating >= 4"}, Cast: {dtype: int8}]
    tags: [target, binary]
  user: {columns: [userId], ops: [Categorify: {capacity: 1000}], tags: [user_id]}
  movie: {columns: [movieId], ops: [Categorify: {freq_threshold: 3}], tags: [item_id]}
output: [label, user, movie]
