"""What each op means. Files, devices and scheduling belong to the layers around it."""

# ruff: noqa: F403 - Each family lists its own ops, so that a new one touches a single file.
from etlcli.ops.buckets import *
from etlcli.ops.categorical import *
from etlcli.ops.continuous import *
from etlcli.ops.encodings import *
from etlcli.ops.functions import *
from etlcli.ops.groups import *
from etlcli.ops.hashing import *
from etlcli.ops.joins import *
from etlcli.ops.labels import *
from etlcli.ops.lists import *
from etlcli.ops.metadata import *
from etlcli.ops.missing import *
from etlcli.ops.similarity import *
from etlcli.ops.sql import *
from etlcli.ops.times import *
from etlcli.ops.types import *
from etlcli.ops.windows import *
