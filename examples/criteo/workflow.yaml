# Criteo's click logs, prepared as for MLPerf's DLRM: keys are folded into 40 million and then numbered.
input:
  names: [label, I1..I13, C1..C26]
  types: {I1..I13: int64, C1..C26: hex}
nodes:
  label:
    columns: [label]
    tags: [target, binary]
  dense:
    columns: [I1..I13]
    ops: [FillMissing, Clip: {min_value: 0}, LogOp]
  sparse:
    columns: [C1..C26]
    ops:
      - FillMissing
      - Compute: {expr: "{col} % 40000000"}
      - Categorify
output: [label, dense, sparse]
