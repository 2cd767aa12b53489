"""Opens a file in its format."""

from etlcli.errors import EtlError
from etlcli.io.options import InputOptions
from etlcli.io.raw import typed
from etlcli.io.raw.base import RawFile
from etlcli.io.raw.delimited import DelimitedFile
from etlcli.io.raw.json_lines import JsonLinesFile
from etlcli.io.raw.streams import Source
from etlcli.io.spelling import Spelling
from etlcli.store import files

_BY_MAGIC = {b"ARROW1\0\0": typed.ArrowFile, b"\xff\xff\xff\xff": typed.ArrowStreamFile}
_REFUSED = {
    b"PK\x03\x04": "is a workbook or an archive; save the sheet as CSV, or name an archive of one file *.zip",
    b"\xd0\xcf\x11\xe0": "is a workbook; save the sheet as CSV",
    b"\x1f\x8b": "is compressed with gzip, so its name must end in .gz",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd, so its name must end in .zst",
    b"PAR1": "is Parquet inside a compressed file; unpack it first",
    b"FEA1": "is Feather version 1; save it as version 2, which is Arrow IPC",
}


def open_raw(entry: files.Entry, options: InputOptions, spelling: Spelling, previous: RawFile | None) -> RawFile:
    source = Source(entry.path, files.absolute(entry.path), entry.size, options.encoding)
    with source.opened() as stream:
        start = bytes(stream.read(256))
    for magic, problem in _REFUSED.items():
        if start.startswith(magic):
            raise EtlError(f"{source.origin}: {problem}")
    for magic, kind in _BY_MAGIC.items():
        if start.startswith(magic):
            return kind(source, spelling)
    if start.startswith(b"Obj\x01"):
        from etlcli.io.raw.avro.file import AvroFile  # fastavro is slow to import.

        return AvroFile(source, spelling)
    # A header may start with these letters too, but would not be followed by control bytes.
    if start.startswith(b"ORC") and min(start.translate(None, b"\t\r\n")) < 32:
        return typed.OrcFile(source, spelling)
    text = start.decode(options.encoding, "ignore").lstrip("\ufeff \t\r\n")
    is_json = options.format == "jsonl" if options.format else text.startswith(("{", "[{", "[\n", "[\r", "[ "))
    return JsonLinesFile(source, options, spelling, previous) if is_json else DelimitedFile(source, options, spelling)
