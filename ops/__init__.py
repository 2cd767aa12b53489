"""What each op means. Files, devices and scheduling belong to the layers around it."""

from etlcli.ops.buckets import Bucketize
from etlcli.ops.categorical import Categorify
from etlcli.ops.continuous import Clip, LogOp, Normalize, NormalizeMinMax, RobustScale
from etlcli.ops.encodings import CountEncode, TargetEncoding
from etlcli.ops.functions import LambdaOp
from etlcli.ops.groups import Groupby, JoinGroupby
from etlcli.ops.hashing import HashBucket, HashedCross
from etlcli.ops.joins import JoinExternal
from etlcli.ops.labels import NegativeSample, NextItem
from etlcli.ops.lists import ListSlice, SplitString, ValueCount
from etlcli.ops.metadata import (
    AddMetadata,
    AddProperties,
    AddTags,
    DropLowCardinality,
    Rename,
    TagAsItemFeatures,
    TagAsItemID,
    TagAsUserFeatures,
    TagAsUserID,
)
from etlcli.ops.missing import Dropna, FillMedian, FillMissing
from etlcli.ops.similarity import ColumnSimilarity
from etlcli.ops.sql import Compute, Filter
from etlcli.ops.times import Recency, TimeCycles, TimeParts
from etlcli.ops.types import Cast, ReduceDtypeSize
from etlcli.ops.windows import DifferenceLag, Window

__all__ = [
    "AddMetadata", "AddProperties", "AddTags", "Bucketize", "Cast", "Categorify", "Clip", "ColumnSimilarity",
    "Compute", "CountEncode", "DifferenceLag", "DropLowCardinality", "Dropna", "FillMedian", "FillMissing", "Filter",
    "Groupby", "HashBucket", "HashedCross", "JoinExternal", "JoinGroupby", "LambdaOp", "ListSlice", "LogOp",
    "NegativeSample", "NextItem", "Normalize", "NormalizeMinMax", "Recency", "ReduceDtypeSize", "Rename",
    "RobustScale", "SplitString", "TagAsItemFeatures", "TagAsItemID", "TagAsUserFeatures", "TagAsUserID",
    "TargetEncoding", "TimeCycles", "TimeParts", "ValueCount", "Window",
]  # fmt: skip
