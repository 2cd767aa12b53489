nodes:
  session: {columns: [session_id], tags: [session, id]}
  time: {columns: [time], tags: [time]}
  item: {columns: [item_id], ops: [Categorify], tags: [item, id]}
  category: {columns: [category], ops: [Categorify], tags: [item]}
  price: {columns: [price], ops: [LogOp, Normalize], tags: [item]}
  label: {columns: [purchased], tags: [target, binary]}
output: [session, time, item, category, price, label]
