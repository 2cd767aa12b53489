# Avazu's click logs, with crosses, counts and target encoding.
input:
  types: {hour: "timestamp:%y%m%d%H", "*_id": string, "*_domain": string, "*_category": string, device_ip: string, device_model: string}
nodes:
  label:
    columns: [click]
    tags: [target, binary]
  time:
    columns: [hour]
    ops: [TimeParts: {parts: [hour, dayofweek]}]
  ids:
    exclude: [id, click, hour, device_ip]
    ops: [Categorify: {freq_threshold: 5}]
  crosses:
    columns: [[site_id, app_id], [device_model, banner_pos]]
    ops: [HashedCross: {num_buckets: 100000}]
  visits:
    columns: [device_ip]
    ops: [CountEncode, LogOp, Normalize]
  rates:
    # A device's rows share a fold, so that none is encoded from the clicks of the same visit.
    columns: [site_id, app_id, [site_id, C14]]
    ops: [TargetEncoding: {target: click, kfold: 5, fold_by: device_ip}]
output: [label, time, ids, crosses, visits, rates]
