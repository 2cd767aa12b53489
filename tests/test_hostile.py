"""Names, keys and folders that were chosen to do harm."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import oracle
import pyarrow as pa
import pytest
import xxhash
from helpers import Output, Refused, contents, etl, memory_for, one_node, reseal
from test_format_1 import FOLDER

from etlcli import Workflow
from etlcli.backends import keys, load_backend
from etlcli.stats import merging

MARK = "INJECTED"
NAMES = ["../../escaped", "/tmp/escaped", f'"}}\n{MARK} = 1 #', f"'''\n{MARK}\n</script><b>{{0}}%s\\", f"$({MARK})\r\n"]
NAMED = json.dumps(
    {
        "nodes": {
            NAMES[0]: {"columns": NAMES, "ops": ["Categorify"]},
            NAMES[2]: {"columns": [NAMES[1]], "ops": [{"Rename": {"postfix": "/.."}}, "CountEncode", "LogOp"]},
            "y": {"columns": ["y"], "tags": ["target"]},
        },
        "output": ["y", NAMES[2], NAMES[0]],
    }
)


def require_harmless(job, folder):
    """Nothing is beside the folder, its JSON is JSON, and no line of any other text starts with a name's text."""
    assert list(folder.parent.iterdir()) == [folder] and not list(job.folder.parent.rglob("escaped*/"))
    assert list(folder.parent.parent.iterdir()) == [folder.parent] and not os.path.exists("/tmp/escaped")
    for name, content in contents(folder).items():
        assert "\n" not in name and ".." not in name.split("/")
        if name.endswith(".json"):
            json.loads(content)
        elif name.endswith((".py", ".pbtxt", ".txt", ".yaml", ".md")):
            assert not any(line.strip().startswith(MARK) for line in content.decode().splitlines()), name
        if name.endswith(".py"):
            assert MARK not in content.decode()


@pytest.mark.parametrize(
    "command",
    [
        *(
            ["transform", "--format", name]
            for name in ("parquet", "merlin", "hugectr", "hugectr-raw", "npy", "tfrecord")
        ),
        *(["transform", "--partition-by", name] for name in NAMES),
        *(["export", name] for name in ("hugectr", "torchrec", "keras", "hkv", "hps", "triton", "onnx")),
        ["export", "embeddings", "--gpus", 1, "--gpu-memory", "80GB"],
    ],
    ids=lambda command: "-".join(map(str, command)).replace("/", ""),
)
def test_column_names_stay_text_and_inside_the_folder(cpu, command):
    data = cpu.file({"y": [0, 1]} | {name: ["../..", "a"] for name in NAMES})
    fitted = cpu.run(NAMED, data).folder
    (folder := cpu.path() / "a" / "out").parent.mkdir(parents=True)
    etl(*command, fitted, *[data] * (command[0] == "transform"), "-o", folder)
    assert contents(folder)
    require_harmless(cpu, folder)


def test_column_names_stay_text_in_a_workflow_and_in_drawings(cpu):
    from xml.etree import ElementTree

    data = cpu.file({"y": [0, 1] * 9} | {name: ["p", "q"] * 9 for name in NAMES})
    etl("init", data, "--target", "y", "-o", workflow := cpu.path(".yaml"))
    assert set(Output(cpu.command("run", workflow, [data])).columns) == {"y", *NAMES}
    drawn = {
        kind: etl("plan", cpu.text(NAMED, ".yaml"), data, "--draw", kind).stdout for kind in ("svg", "dot", "mermaid")
    }
    assert not any(line.strip().startswith(MARK) for text in drawn.values() for line in text.splitlines())
    assert not [x for x in ElementTree.fromstring(drawn["svg"]).iter() if x.tag.endswith(("}script", "}b"))]


P1, P2, P3, P4, P5 = (
    0x9E3779B185EBCA87,
    0xC2B2AE3D27D4EB4F,
    0x165667B19E3779F9,
    0x85EBCA77C2B2AE63,
    0x27D4EB2F165667C5,
)


def colliding_strings(count):
    """A change to one lane of XXH64 that the next undoes, whatever the seed."""
    first, second = 2**33 * pow(P2, -1, 2**64), -P1 * pow(P2, -1, 2**64)
    return [b"".join((i * x % 2**64).to_bytes(8, "little") + bytes(24) for x in (first, second)) for i in range(count)]


def integer_with_hash(value):
    def over(x, factor):
        return x * pow(factor, -1, 2**64) % 2**64

    def turned_back(x, bits):
        return (x >> bits | x << 64 - bits) % 2**64

    x = over(value ^ value >> 32, P3)
    x = over(x ^ x >> 29 ^ x >> 58, P2)
    x = turned_back(over((x ^ x >> 33) - P4, P1), 27) ^ P5 + 8
    return over(turned_back(over(x, P1), 31), P2)


def test_strings_that_collide_in_xxh64_under_every_seed_do_not_in_the_index(device):
    backend, values = load_backend(device), colliding_strings(500)
    assert len({xxhash.xxh64_intdigest(x, seed=12345) for x in values}) == 1
    words = keys.to_keys(backend, backend.from_arrow(pa.array(values)).values, 12345).words
    assert len(set(words.tolist())) == len(values)


@pytest.mark.parametrize("kind", ["strings", "integers"])
def test_keys_chosen_to_share_a_shard_are_spread(one_job, monkeypatch, kind):
    values = colliding_strings(3000) if kind == "strings" else [integer_with_hash(i << 50) for i in range(3000)]
    assert len({oracle.xxh64(x) % 2**50 for x in values}) == 1
    data = {"x": pa.array(values, pa.binary() if kind == "strings" else pa.uint64()), "n": np.ones(len(values))}
    halvings, of_hash = [], merging._of_hash
    monkeypatch.setattr(merging, "_of_hash", lambda *given: halvings.append(given[-1]) or of_hash(*given))
    with memory_for(400):
        assert one_job.run(one_node("Categorify", "[x]"), data)["x"] == oracle.categorify(
            values, oracle.vocabulary(values)
        )
        assert one_job.run(one_node("Groupby: {groupby_cols: x, aggs: list}"), data)["x"] == values
    assert 1 <= max(halvings) <= 4


WATCHED = """
import sys
from etlcli import Workflow
row = {"user": "u", "item": 3, "last_item": 4, "price": 1.5, "views": 2, "time": 1, "tags": "a", "clicked": 0}
Workflow.load(sys.argv[1]).transform_rows([row])  # imports all that it needs
def watch(event, arguments):
    if event in ("open", "pickle.find_class", "exec", "os.system", "subprocess.Popen", "socket.connect"):
        print(event, arguments[0])
sys.addaudithook(watch)
Workflow.load(sys.argv[2]).transform_rows([row])
"""


def test_loading_runs_no_code_and_opens_only_its_own_files(cpu):
    fitted = shutil.copytree(FOLDER / "fitted", cpu.path())
    seen = subprocess.run(
        [sys.executable, "-c", WATCHED, FOLDER / "fitted", fitted], capture_output=True, text=True, check=True
    )
    assert seen.stdout and all(line.startswith(f"open {fitted}/") for line in seen.stdout.splitlines()), seen.stdout


@pytest.mark.parametrize(
    "path", ["../outside.pqt", "vocabularies/../../outside.pqt", "{}/outside.pqt", "file://{}/outside.pqt"]
)
def test_a_manifest_cannot_name_a_file_outside(cpu, path):
    fitted = cpu.fit(one_node("Categorify"), [1])
    manifest = json.loads((fitted / "manifest.json").read_text())
    [vocabulary] = manifest["statistics"].values()
    shutil.copy(fitted / vocabulary["file"], cpu.folder / "outside.pqt")
    vocabulary["file"] = path.format(cpu.folder)
    (fitted / "manifest.json").write_text(json.dumps(manifest))
    reseal(fitted)
    with pytest.raises(Exception, match=r"is damaged: statistics.*file"):
        Workflow.load(fitted)


def test_a_changed_count_is_seen_in_the_middle_of_a_large_file(cpu):
    fitted = cpu.fit(
        one_node("JoinGroupby: {cont_cols: v, stats: sum}", "[x]"), {"x": range(10**6), "v": np.arange(10**6) / 7}
    )
    [table] = fitted.glob("tables/*")
    content = bytearray(table.read_bytes())
    content[len(content) * 7 // 10 + 12345] ^= 1
    table.write_bytes(content)
    with pytest.raises(Refused, match="it was changed"):
        cpu.transform(fitted, [1])


@pytest.mark.parametrize("listing", ["[]", "", '{"files": []}'])
def test_a_damaged_list_of_contents_lets_nothing_be_overwritten(cpu, listing):
    out = cpu.run(one_node(), [1]).folder
    (out / ".etl-contents.json").write_text(listing)
    with pytest.raises(Refused, match="which etl did not write"):
        etl("run", cpu.text(one_node(), ".yaml"), cpu.file([2]), "-o", out, "--overwrite")


def test_overwrite_spares_inputs_behind_links_and_what_links_point_to(cpu):
    workflow, out = cpu.text(one_node("Categorify"), ".yaml"), cpu.run(one_node("Categorify"), [1]).folder
    (mine := cpu.path()).mkdir()
    (mine / "notes.txt").write_text("keep")
    (link := cpu.path()).symlink_to(out)
    (to_mine := cpu.path()).symlink_to(mine)
    (rows := cpu.path(".parquet")).symlink_to(out / "part_00000.parquet")
    data, joining = cpu.file([2]), cpu.text(one_node("JoinExternal: {df_ext: t, on: x}", tables={"t": out}), ".yaml")
    before = contents(cpu.folder)
    for arguments in [
        ("run", workflow, link, "-o", out),
        ("run", workflow, out, "-o", link),
        ("run", workflow, rows, "-o", out),
        ("run", workflow, f"{out}/../{out.name}/*.parquet", "-o", f"{out}/"),
        ("run", joining, data, "-o", out),
        ("run", workflow, data, "-o", to_mine),
        ("run", workflow, data, "-o", cpu.folder),
        ("update", out, data, "-o", out),
        ("decode", out, data, "-o", out),
        ("split", out, "--fraction", "0.5,0.5", "-o", out),
        ("export", "torchrec", out, "-o", out),
    ]:
        with pytest.raises(Refused, match=r"which this run reads|not written by etl"):
            etl(*arguments, "--overwrite")
    assert contents(cpu.folder) == before
