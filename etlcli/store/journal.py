"""A record of finished work, from which a killed run resumes."""

import hashlib
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from etlcli.store import files


class Note(NamedTuple):
    """The place where one task's result is recorded, as JSON."""

    path: str

    def write(self, result: Any) -> None:
        files.write_bytes(self.path, json.dumps(result).encode())


class Journal:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        files.make_folder(folder)
        self._earlier = {entry.path for entry in files.children(folder)}

    def within(self, name: str) -> "Journal":
        return Journal(f"{self.folder}/{name}")

    def note(self, *name: object) -> Note:
        return Note(f"{self.folder}/{hashlib.sha256(json.dumps(name).encode()).hexdigest()[:24]}.json")

    def result(self, note: Note) -> Any:
        """What an earlier run recorded there, or None."""
        if note.path not in self._earlier:
            return None
        try:
            return json.loads(files.read_bytes(note.path))
        except ValueError:
            return None  # A power cut emptied it, so the work is done again.

    def decided[T](self, name: str, decide: Callable[[], T]) -> T:
        """A choice that finished work depends on, which a resumed run must repeat whatever its workers or memory."""
        note = self.note(name)
        if (choice := self.result(note)) is None:
            note.write(choice := decide())
        return choice
