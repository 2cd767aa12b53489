"""pydantic's findings in the user's words."""

from typing import Any

from pydantic import BaseModel, ValidationError

from etlcli.errors import suggestion

KeyPath = tuple[str | int, ...]

_TUNING = {
    "split_out", "split_every", "cat_cache", "on_host", "search_sorted", "cardinality_memory_limit", "out_path",
    "cache", "kind_ext", "on_device",
}  # fmt: skip


def explained(invalid: ValidationError, model: type[BaseModel], data: Any, subject: str) -> tuple[KeyPath, str]:
    """Where in the data the mistake is, and what it is."""
    # A union reports each of its branches. The one that got furthest is the one the user meant.
    problems = [(_steps_in(data, problem["loc"]), problem) for problem in invalid.errors()]
    steps, problem = max(problems, key=lambda item: (len(item[0]), not item[1]["type"].endswith(("_type", "missing"))))
    name = next((step for step in reversed(steps) if isinstance(step, str)), "")
    if problem["type"] == "extra_forbidden":
        known = [info.alias or key for key, info in model.model_fields.items()]
        advice = "etl tunes itself, so remove it" if name in _TUNING else suggestion(name, known)
        return steps, f'{subject} has no setting "{name}"; {advice}'
    if problem["type"] == "missing":
        return steps, f"{subject} needs {problem['loc'][-1]}"
    if problem["type"] == "value_error":
        return steps, f"{name + ':' if name else subject} {problem['msg'].removeprefix('Value error, ')}"
    wanted = "should be a mapping" if problem["type"] == "model_type" else problem["msg"].removeprefix("Input ")
    is_scalar = not isinstance(problem["input"], dict | list)
    quotes = "; put it in quotes" if problem["type"] == "string_type" and is_scalar else ""
    return steps, f"{name or subject} {wanted}, not {str(problem['input'])[:80]!r}{quotes}"


def _steps_in(data: Any, location: KeyPath) -> KeyPath:
    """The location without pydantic's names for the branches of unions."""
    steps = []
    for step in location:
        parts = dict(enumerate(data)) if isinstance(data, list) else data
        if isinstance(parts, dict) and step in parts:
            steps.append(step)
            data = parts[step]
    return tuple(steps)
