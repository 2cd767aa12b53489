"""A YAML document that knows the line of each of its parts."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML, MappingNode, SequenceNode
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from etlcli.errors import EtlError, suggestion
from etlcli.store import files

KeyPath = tuple[str | int, ...]
_Model = TypeVar("_Model", bound=BaseModel)

_TUNING = {"split_out", "split_every", "cat_cache", "on_host", "search_sorted", "cardinality_memory_limit", "out_path"}


def parse_yaml(text: str, name: str) -> Any:
    try:
        return YAML(typ="safe", pure=True).load(text)
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        opened = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        raise EtlError(f"{name}:{mark.line + 1}: {error.problem}{opened}") from None
    except (YAMLError, RecursionError, ValueError, TypeError) as error:
        raise EtlError(f"{name}: is not valid YAML: {error}") from None


@dataclass(frozen=True)
class Document:
    name: str
    data: Any
    text: str = ""  # empty for a workflow that was stored as data
    flags: dict[KeyPath, str] = field(default_factory=dict)  # parts that came from the command line

    @classmethod
    def read(cls, path: str) -> "Document":
        try:
            text = files.read_bytes(path := files.checked(path)).decode("utf-8-sig")
        except OSError as error:
            raise EtlError(f"{path}: cannot read the workflow: {error.strerror or error}") from None
        except UnicodeError:
            raise EtlError(f"{path}: a workflow is a YAML file in UTF-8, and this is not") from None
        return cls(path, parse_yaml(text, path), text)

    def place(self, path: KeyPath) -> str:
        """`file:line` of the part at `path`, or of the nearest part around it."""
        if flag := self.flags.get(path[:2]):
            return flag
        if (node := self._tree) is None:
            return self.name
        line = node.start_mark.line
        for step in path:
            if isinstance(node, MappingNode) and (pairs := [pair for pair in node.value if pair[0].value == str(step)]):
                line, node = pairs[0][0].start_mark.line, pairs[0][1]
            elif isinstance(node, SequenceNode) and isinstance(step, int) and step < len(node.value):
                node = node.value[step]
                line = node.start_mark.line
        return f"{self.name}:{line + 1}"

    @cached_property
    def _tree(self) -> Any:
        return YAML(typ="safe", pure=True).compose(self.text)

    def error(self, path: KeyPath, message: str) -> EtlError:
        return EtlError(f"{self.place(path)}: {message}")

    def validated(self, model: type[_Model], data: Any, path: KeyPath, subject: str) -> _Model:
        try:
            return model.model_validate(data)
        except ValidationError as invalid:
            # A union reports each of its branches. The one that got furthest is the one the user meant.
            problems = [(_steps_in(data, problem["loc"]), problem) for problem in invalid.errors()]
            steps, problem = max(
                problems, key=lambda item: (len(item[0]), not item[1]["type"].endswith(("_type", "missing")))
            )
        name = next((step for step in reversed(steps) if isinstance(step, str)), "")
        if problem["type"] == "extra_forbidden":
            advice = "etl tunes itself, so remove it" if name in _TUNING else suggestion(name, _keys_of(model))
            message = f'{subject} has no setting "{name}"; {advice}'
        elif problem["type"] == "missing":
            message = f"{subject} needs {problem['loc'][-1]}"
        elif problem["type"] == "value_error":
            message = f"{name + ':' if name else subject} {problem['msg'].removeprefix('Value error, ')}"
        else:
            wanted = "should be a mapping" if problem["type"] == "model_type" else problem["msg"].removeprefix("Input ")
            quotes = "; put it in quotes" if problem["type"] == "string_type" and _is_scalar(problem["input"]) else ""
            message = f"{name or subject} {wanted}, not {str(problem['input'])[:80]!r}{quotes}"
        raise self.error(path + steps, message)


def _steps_in(data: Any, location: KeyPath) -> KeyPath:
    """The location without pydantic's names for the branches of unions."""
    steps = []
    for step in location:
        parts = dict(enumerate(data)) if isinstance(data, list) else data
        if isinstance(parts, dict) and step in parts:
            steps.append(step)
            data = parts[step]
    return tuple(steps)


def _keys_of(model: type[BaseModel]) -> list[str]:
    return [info.alias or name for name, info in model.model_fields.items()]


def _is_scalar(value: object) -> bool:
    return not isinstance(value, dict | list)
