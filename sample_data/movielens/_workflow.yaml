nodes:
  user: {columns: [userId], ops: [Categorify], tags: [user, id]}
  movie: {columns: [movieId], ops: [Categorify], tags: [item, id]}
  genres: {columns: [genres], ops: [Categorify], tags: [item]}
  time: {columns: [timestamp], ops: [Normalize], tags: [context]}
  rating: {columns: [rating], tags: [target, regression]}
  liked: {columns: [liked], tags: [target, binary]}
output: [user, movie, genres, time, rating, liked]
