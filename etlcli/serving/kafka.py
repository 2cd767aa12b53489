"""Deltas on a Kafka topic: each an uncompressed zip of its folder, cut into messages on partition 0."""

import hashlib
import io
import json
import os
import re
import zipfile
from typing import Any, NamedTuple

from pydantic import BaseModel, Field

from etlcli.errors import EtlError, how_to_install
from etlcli.store import files
from etlcli.workflow.deltas import DELTA_FOLDER
from etlcli.workflow.fitted import Fitted

MESSAGE_BYTES = 512 << 10
"""Brokers take about a megabyte by default."""
MOST_PARTS = 8192
HEADER = "etl-delta"
_TIMEOUT_SECONDS = 30


class Label(BaseModel):
    """In each message's header, as JSON."""

    first: str  # the workflow that the line of updates began with
    parent: str
    workflow_id: str
    sha256: str
    part: int = Field(ge=0)
    parts: int = Field(ge=1, le=MOST_PARTS)


class Topic(NamedTuple):
    url: str
    name: str
    settings: dict[str, Any]

    @classmethod
    def at(cls, url: str) -> "Topic":
        if not (match := re.fullmatch(r"kafka://([^/@?\s]+)/([A-Za-z0-9._-]{1,249})", url)):
            raise EtlError("a topic is kafka://HOST:PORT[,HOST:PORT]/NAME; credentials go in ETL_KAFKA_SETTINGS")
        try:
            more = dict(json.loads(os.environ.get("ETL_KAFKA_SETTINGS", "{}")))
        except (ValueError, TypeError):
            raise EtlError("ETL_KAFKA_SETTINGS is not a JSON object of librdkafka's settings") from None
        library()
        return cls(url, match[2], {"bootstrap.servers": match[1], **more})

    def client(self, kind: str, settings: dict[str, Any]) -> Any:
        try:
            return getattr(library(), kind)(settings | self.settings)
        except library().KafkaException as error:
            raise EtlError(f"ETL_KAFKA_SETTINGS: {error.args[0].str()}") from None


def library() -> Any:
    try:
        import confluent_kafka
    except ImportError:
        raise EtlError(f"Kafka needs the kafka extra: {how_to_install('kafka')}") from None
    return confluent_kafka


def publish(fitted: Fitted, topic: Topic) -> int:
    """Returns the bytes sent. Sending a delta again does no harm."""
    schema, folder, packed = fitted.manifest.output, f"{fitted.folder}/{DELTA_FOLDER}", io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name in files.names_under(folder):
            archive.writestr(zipfile.ZipInfo(name), files.read_bytes(f"{folder}/{name}"))
    content, (first, *_), (*_, parent) = packed.getbuffer(), schema.lineage.ancestors, schema.lineage.ancestors
    if len(starts := range(0, len(content), MESSAGE_BYTES)) > MOST_PARTS:
        raise EtlError(f"{folder}: is over the limit of 4 GiB for a delta; give the servers the folder instead")
    sha256, failures = hashlib.sha256(content).hexdigest(), list[Any]()
    producer = topic.client("Producer", {"enable.idempotence": True, "message.timeout.ms": 1000 * _TIMEOUT_SECONDS})
    for part, start in enumerate(starts):
        label = Label(
            first=first, parent=parent, workflow_id=schema.workflow_id, sha256=sha256, part=part, parts=len(starts)
        )
        producer.produce(
            topic.name,
            bytes(content[start : start + MESSAGE_BYTES]),
            f"{schema.workflow_id}/{part}",  # A compacted topic keeps one message for each key.
            partition=0,
            headers={HEADER: label.model_dump_json()},
            on_delivery=lambda error, message: failures.append(error),
        )
        if part % 32 == 31 or part == len(starts) - 1:
            producer.flush()
        for error in filter(None, failures):
            raise OSError(f"{topic.url}: {error.str()}. The update is written; add --resume to send its delta again")
    return len(content)
