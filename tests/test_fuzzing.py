"""Whatever etl parses itself, when it is mangled, gives a result or a clear error. `--seeds` tries more."""

import copy
import json
import random
import shutil
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
from helpers import ROOT, Refused, close, etl, one_node, reseal
from ruamel.yaml import YAML
from test_format_1 import FOLDER, RECORDED
from ways import served

from etlcli import EtlError, Workflow
from etlcli.ops.registry import OPS
from etlcli.selectors import select

JUNK = [
    None, True, 0, -1, 1, 3, 0.5, -1e308, 2**31, 2**63, 10**30, "", " ", "x", "price", "user", "../x", "/etc/passwd",
    "\0", "\ud800", "é" * 5000, "{col}", "{", "*", "[", "tag:", "a1..a999999999", "int8", "list<", "null", "1e999",
    "timestamp[s, tz=Nowhere]", "list<int8>", "7d", [], [[]], [None], ["price", "price"], [["user", "item"]], [1, "a"],
    {}, {"": None}, {"price": 1}, {"a": {"b": []}},
]  # fmt: skip
DATA = {"i": [1, None, -(2**63)], "f": [0.5, 1e308, None], "s": ["a", "", None], "l": [[1], [], None]}


@contextmanager
def contained():
    """Its limits are far above what any case needs, and catch only a hang or a runaway."""
    memory, start = psutil.Process().memory_info().rss, time.process_time()
    with suppress(EtlError, Refused):
        yield
    assert time.process_time() - start < 60 and psutil.Process().memory_info().rss - memory < 2 << 30


def mangled_text(rng, text, pieces):
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, cut = rng.randint(0, len(text)), rng.choice([0, 0, 1, 3, 20])
        text = text[:at] + rng.choice([text[:0], text[at : at + 9] * rng.choice([2, 300]), *pieces]) + text[at + cut :]
    return text


def mangled_tree(rng, tree):
    def places(part):
        for key in list(part) if isinstance(part, dict) else range(len(part)) if isinstance(part, list) else ():
            yield part, key
            yield from places(part[key])

    found = list(places(tree := copy.deepcopy(tree)))
    (part, key), (other, other_key) = rng.choice(found), rng.choice(found)
    if rng.random() < 0.15:
        del part[key]
    else:
        part[key] = copy.deepcopy(other[other_key] if rng.random() < 0.25 else rng.choice(JUNK))
    return tree


def test_a_random_selector(seed):
    rng, columns = random.Random(seed), {"I1": ["target"], "I2": [], "a.b": [], "[": [], "a" * 500: []}
    for start in ["I1..I2", "tag:target", "I*", "a", "[a-z]?"] * 4:
        with contained():
            pieces = [
                "..",
                "*",
                "*a" * 200,
                "[",
                "]",
                "[z-a]",
                "[!",
                "\\",
                "9" * 30,
                "٣",
                "\n",
                "1a" * 3000,
                "1..1" * 999,
            ]
            assert set(select(mangled_text(rng, start, pieces), columns)) <= set(columns)


def test_a_random_workflow_file(seed, cpu):
    rng, text = random.Random(seed), (FOLDER / "workflow.yaml").read_text()
    for table in ("items", "prices", "words"):
        shutil.copy(FOLDER / f"{table}.csv", cpu.folder)
    pieces = [
        *"{}[]:,'\"\t\n#&*!|>%@-\0",
        "&a ",
        "*a",
        "!!python/object:os.system ",
        "<<: ",
        "? ",
        "---\n",
        "!!binary ",
        "2024-01-01",
    ]
    for content in [mangled_text(rng, text, pieces), json.dumps(mangled_tree(rng, YAML(typ="safe").load(text)))]:
        with contained():
            etl("plan", cpu.text(content, ".yaml"), FOLDER / "train.csv")


def test_a_random_setting_of_an_op(seed, cpu):
    rng = random.Random(seed)
    for name, op in rng.sample(sorted(OPS.items()), 3):
        example, setting = op.example, rng.choice(list(op.model_fields))
        settings = YAML(typ="safe").load(f"{{{example.settings}}}") | {setting: rng.choice(JUNK + list(example.given))}
        tables = example.table and {"t": cpu.file(dict(example.table))}
        with contained():
            cpu.run(one_node(f"{name}: {json.dumps(settings)}", example.columns, tables), dict(example.given))


def test_a_random_expression(seed, cpu):
    rng, manual = random.Random(seed), (ROOT / "docs/sql.md").read_text()
    functions = sorted(
        {word.partition("(")[0] for word in manual.split("`")[1::2] if word.partition("(")[0].isidentifier()}
    )
    atoms = [
        "i",
        "f",
        "s",
        "l",
        "null",
        "true",
        "0",
        "-1",
        "1.5",
        "9223372036854775807",
        "1e308",
        "''",
        "'%a'",
        "'('",
        "[1]",
        "to_timestamp(i)",
        "interval 1 day",
    ]
    operators = ["+", "-", "*", "/", "//", "%", "^", "||", "=", "<", "and", "or", "like", "in", "is"]

    def expression(depth):
        if not depth or rng.random() < 0.3:
            return rng.choice(atoms)
        a, b, c = (expression(depth - 1) for _ in range(3))
        call = f"{rng.choice(functions)}({', '.join([a, b, c][: rng.choice([0, 1, 1, 1, 2, 2, 3])])})"
        cast = f"{a}::{rng.choice(['int', 'utinyint', 'double', 'varchar', 'date', 'timestamp', 'int[]', 'bool'])}"
        return rng.choice(
            [
                call,
                call,
                cast,
                f"({a} {rng.choice(operators)} {b})",
                f"case when {a} then {b} else {c} end",
                f"({a})[{b}]",
            ]
        )

    pieces = [*"()[]',;\"{}\\", "(" * 500, "select ", " over () ", "--", "/*", "$$", " not" * 500, "\0"]
    for text in [expression(1), expression(2), expression(3), mangled_text(rng, expression(2), pieces)]:
        with contained():
            cpu.run(one_node(f"Compute: {json.dumps({'name': 'r', 'expr': text})}"), DATA)


def test_a_random_change_to_a_fitted_folder_is_never_applied(seed, cpu):
    rng, fitted = random.Random(seed), shutil.copytree(FOLDER / "fitted", cpu.path())
    path = rng.choice([fitted / "manifest.json", rng.choice(sorted(fitted.glob("*/*.pqt")))])
    content = bytearray(path.read_bytes())
    at = rng.randrange(len(content))
    content[at:] = b"" if rng.random() < 0.2 else bytes([content[at] ^ 1 << rng.randrange(8)]) + content[at + 1 :]
    path.write_bytes(content)
    with contained():  # A file that this job never reads may have changed, or only some white space.
        assert close(cpu.transform(fitted, FOLDER / "later.csv", flags=["--as", "eval"]).table.to_pylist(), RECORDED)


def test_a_random_manifest_that_was_sealed_again(seed, cpu):
    rng, fitted = random.Random(seed), shutil.copytree(FOLDER / "fitted", cpu.path())
    manifest = json.loads((fitted / "manifest.json").read_text())
    part = rng.choice(["statistics"] * 6 + list(manifest))
    manifest |= mangled_tree(rng, {part: manifest.pop(part)})
    (fitted / "manifest.json").write_text(json.dumps(manifest))
    reseal(fitted)
    with contained():
        cpu.command("transform", fitted, [FOLDER / "later.csv"], ["--as", "eval"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with served(shutil.copytree(FOLDER / "fitted", tmp_path_factory.mktemp("served") / "fitted")) as client:
        yield client


ROW = {
    "user": "visitor-number-0",
    "item": 3,
    "last_item": 4,
    "price": 1.5,
    "views": 2,
    "time": 1700000000,
    "tags": "a|b",
    "clicked": 0,
}
TENSORS = [
    {"name": name, "shape": [1, 1], "data": [x], "datatype": {str: "BYTES", int: "INT64", float: "FP64"}[type(x)]}
    for name, x in ROW.items()
]


def test_a_random_request(seed, server):
    rng, pieces = random.Random(seed), [b"[" * 5000, b"\xff", b'"', b"NaN", b"1e999", b"9" * 5000, b"\\ud800", b"{}"]
    for path, body in {"/transform": {"rows": [ROW, ROW]}, "/v2/models/etl/infer": {"inputs": TENSORS}}.items():
        for content in [
            json.dumps(mangled_tree(rng, body)).encode(),
            mangled_text(rng, json.dumps(body).encode(), pieces),
        ]:
            status, answer, _ = server.send(path, content)
            assert status == 200 or (400 <= status < 500 and answer["error"]), content[:500]
        assert server.send(path, body)[0] == 200


def test_a_random_call_from_python(seed):
    rng, workflow = random.Random(seed), Workflow.load(FOLDER / "fitted")
    with contained():
        workflow.transform_rows(mangled_tree(rng, [ROW, ROW]))
    with contained():
        workflow.transform_arrays(mangled_tree(rng, {name: [x, x] for name, x in ROW.items()}))
