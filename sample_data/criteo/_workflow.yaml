nodes:
  label:
    columns: [label]
    tags: [target, binary]
  dense:
    columns: [I1..I13]
    ops: [FillMissing, Clip: {min_value: 0}, LogOp, Normalize]
  sparse:
    columns: [C1..C26]
    ops: [Categorify]
output: [label, dense, sparse]
