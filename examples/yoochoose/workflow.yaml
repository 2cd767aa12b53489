# Next-item prediction on YooChoose's sessions. Time is in seconds since 1970.
nodes:
  item: {columns: [ItemId], ops: [Categorify: {freq_threshold: 2}], tags: [item_id]}
  weekday: {columns: [Time], ops: [TimeParts: {parts: dayofweek, unit: s}]}
  pause:
    columns: [Time]
    ops:
      - DifferenceLag: {partition_cols: SessionId, sort_cols: Time}
      - Rename: {name: pause}
      - FillMissing
      - LogOp
      - Normalize
  keys: {columns: [SessionId, Time]}
  sessions:
    from: [keys, item, weekday, pause]
    ops:
      - Groupby: {groupby_cols: SessionId, sort_cols: Time, aggs: {ItemId: list, pause: list, Time_dayofweek: first}}
      - Filter: {where: "len(ItemId_list) > 1", when: [train, eval]}
      - NextItem
  sequences:
    from: [sessions]
    columns: ["tag:list"]
    ops: [ListSlice: {start: -20, pad: true, pad_side: left}]
  rest: {from: [sessions], exclude: ["tag:list"]}
output: [sequences, rest]
