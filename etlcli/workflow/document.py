"""A YAML document that knows the line of each of its parts."""

import posixpath
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML, MappingNode, SequenceNode
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from etlcli.errors import EtlError
from etlcli.store import files
from etlcli.validation import KeyPath, explained

MAX_BYTES = 1 << 20
MAX_DEPTH = 64
MAX_VALUES = 1_000_000
"""With every alias spelt out: ten lines of them can stand for a billion."""


def parse_yaml(text: str, name: str) -> Any:
    if len(text) > MAX_BYTES:
        raise _too_long(name)
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_DEPTH
    try:
        tree = yaml.compose(text)
        _measured(tree, name, {})
        return tree and yaml.constructor.construct_document(tree)
    except MaxDepthExceededError as error:
        raise _too_deep(name, error.problem_mark) from None
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        opened = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        raise EtlError(f"{name}:{mark.line + 1}: {error.problem}{opened}") from None
    except (YAMLError, RecursionError, ValueError, TypeError) as error:
        raise EtlError(f"{name}: is not valid YAML: {error}") from None


def _measured(node: Any, name: str, known: dict[int, tuple[int, int]]) -> tuple[int, int]:
    """Its values and its depth, through aliases."""
    if not isinstance(node, MappingNode | SequenceNode):
        if node and re.search("[\ud800-\udfff]", node.value):
            raise EtlError(
                f"{name}:{node.start_mark.line + 1}: has half of a surrogate pair; write the character itself"
            )
        return 1, 0
    if id(node) not in known:
        known[id(node)] = 1, MAX_DEPTH  # for an alias within its own anchor
        children = node.value if isinstance(node, SequenceNode) else [part for pair in node.value for part in pair]
        inner = [_measured(child, name, known) for child in children]
        values, depth = known[id(node)] = 1 + sum(x for x, _ in inner), 1 + max((x for _, x in inner), default=0)
        if depth > MAX_DEPTH:
            raise _too_deep(name, node.start_mark)
        if values > MAX_VALUES:
            raise EtlError(
                f"{name}:{node.start_mark.line + 1}: aliases make more than the limit of {MAX_VALUES:,} values"
            )
    return known[id(node)]


def _too_deep(name: str, mark: Any) -> EtlError:
    return EtlError(f"{name}:{mark.line + 1}: is nested deeper than the limit of {MAX_DEPTH} levels")


def _too_long(name: str) -> EtlError:
    return EtlError(f"{name}: is longer than a workflow's limit of {MAX_BYTES:,} bytes; did you give the data first?")


@dataclass(frozen=True)
class Document:
    name: str
    data: Any
    text: str = ""  # empty for a workflow that was stored as data
    flags: dict[KeyPath, str] = field(default_factory=dict)  # parts that came from the command line
    folder: str = ""  # that its paths are relative to

    @classmethod
    def read(cls, path: str) -> "Document":
        try:
            if len(content := files.read_bytes(path := files.checked(path), 0, MAX_BYTES + 1)) > MAX_BYTES:
                raise _too_long(path)
            text = content.decode("utf-8-sig")
        except OSError as error:
            raise EtlError(f"{path}: cannot read the workflow: {error.strerror or error}") from None
        except UnicodeError:
            raise EtlError(f"{path}: a workflow is a YAML file in UTF-8, and this is not") from None
        return cls(path, parse_yaml(text, path), text, folder=path.rpartition("/")[0] or "/" * path.startswith("/"))

    def path_to(self, given: str) -> str:
        return given if files.is_remote(given := files.checked(given)) else posixpath.join(self.folder, given)

    def place(self, path: KeyPath) -> str:
        """`file:line` of the part at `path`, or of the nearest part around it."""
        if flag := self.flags.get(path[:2]):
            return flag
        if (node := self._tree) is None:
            return f'{self.name}, node "{path[1]}"' if path[:1] == ("nodes",) and path[1:] else self.name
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

    def validated[Model: BaseModel](self, model: type[Model], data: Any, path: KeyPath, subject: str) -> Model:
        try:
            return model.model_validate(data)
        except ValidationError as invalid:
            steps, message = explained(invalid, model, data, subject)
        raise self.error(path + steps, message)
