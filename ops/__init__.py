"""What each op means. Files, devices and scheduling belong to the layers around it."""

from etlcli.ops.base import Op
from etlcli.ops.categorical import Categorify, HashBucket
from etlcli.ops.continuous import Clip, LogOp, Normalize
from etlcli.ops.missing import FillMissing

OPS: dict[str, type[Op]] = {op.__name__: op for op in (Categorify, Clip, FillMissing, HashBucket, LogOp, Normalize)}
