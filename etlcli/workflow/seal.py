"""JSON files that carry their own digest, so that any change to them shows."""

import hashlib
import json
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json

FIELD = "sha256"


def _digest(data: dict[str, Any]) -> str:
    """Of the values and their order, so other line ends or indents change nothing."""
    rest = {name: value for name, value in data.items() if name != FIELD}
    return hashlib.sha256(json.dumps(rest, separators=(",", ":")).encode()).hexdigest()


def sealed(model: BaseModel, indent: int | None = None) -> bytes:
    data = json.loads(model.model_dump_json())
    return to_json(data | {FIELD: _digest(data)}, indent=indent) + b"\n"  # `json` indents in pure Python.


def require_intact(data: Any) -> Any:
    """Raises ValueError unless it is what was sealed."""
    if not isinstance(data, dict) or data.get(FIELD) != _digest(data):
        raise ValueError("it was changed after the fit; fit again, or restore the file")
    return data
