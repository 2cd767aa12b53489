"""What an update changed: enough to turn a copy of the workflow before it into one that serves as the one after.

delta/manifest.json      the new manifest, whose last ancestor is the workflow that it applies to
      vocabularies/...   the new keys of each vocabulary that grew
      tables/...         whole, for each statistic that was fitted again
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from etlcli import dtypes
from etlcli.errors import EtlError
from etlcli.stats.key_file import KEYS, KeyFile, stamp_of
from etlcli.stats.ranking import Counted
from etlcli.stats.vocabulary import Vocabulary, write_vocabulary
from etlcli.store import files
from etlcli.store.workspace import Workspace
from etlcli.workflow.fitted import MANIFEST_FILE, PROFILE_FILE, Fitted, Manifest, copy_files, parsed_manifest
from etlcli.workflow.seal import sealed

DELTA_FOLDER = "delta"


def _stored(manifest: Manifest) -> dict[str, KeyFile]:
    return {key: fit for key, fit in manifest.statistics.items() if isinstance(fit, KeyFile)}


def _grows(fit: KeyFile) -> bool:
    return isinstance(fit, Vocabulary) and fit.gives_ids


def _keys(folder: str, stored: KeyFile, key_type: str, positions: range) -> Iterator[Counted]:
    widened = stored.model_copy(update={"key_type": key_type})
    blocks = widened.blocks(Workspace.for_reading(folder), [KEYS, "count"], positions) if positions else ()
    return ((values.values, counts.array.astype(np.int64, copy=False)) for values, counts in blocks)


def write_delta(before: Fitted, after: Fitted) -> None:
    files.make_folder(folder := f"{after.folder}/{DELTA_FOLDER}")
    old = _stored(before.manifest)
    for key, new in _stored(after.manifest).items():
        if _grows(new) and (added := range(old[key].size, new.size)):
            keys, first_id = _keys(after.folder, new, new.key_type, added), new.first_id + added.start
            write_vocabulary(
                Workspace.for_reading(folder), new.stem, dtypes.from_name(new.key_type), first_id, keys, 0, 0
            )
        elif not _grows(new) and new != old.get(key):
            copy_files([new.file], after.folder, folder)
    copy_files([MANIFEST_FILE], after.folder, folder)


def names_in(manifest: Manifest) -> set[str]:
    """The files that its delta may have."""
    return {MANIFEST_FILE, *(fit.file for fit in _stored(manifest).values())}


def apply_deltas(base: Fitted, folders: Sequence[str], target: Path) -> None:
    """In order. The result serves, but lacks the counts that another update would need."""
    chain = [base.manifest, *(parsed_manifest(files.read_bytes(f"{x}/{MANIFEST_FILE}"), x) for x in folders)]
    homes, workspace = [base.folder, *folders], Workspace.for_reading(str(target))
    versions, statistics = list(map(_stored, chain)), dict(chain[-1].statistics)
    for key, last in versions[-1].items():
        if any(key not in version for version in versions):
            raise EtlError(f'the delta has the statistic "{key}", which the workflow before it lacks')
        own = [version[key] for version in versions]
        if not _grows(last):
            newest = max(i for i, fit in enumerate(own) if not i or fit != own[i - 1])
            copy_files([last.file], homes[newest], str(target))
            continue
        sizes = [fit.size - (own[i - 1].size if i else 0) for i, fit in enumerate(own)]
        # No manifest describes a delta's own file. The checksum of all the keys vouches for it below.
        stamps = [stamp_of(f"{homes[i]}/{fit.file}") if i and sizes[i] > 0 else {} for i, fit in enumerate(own)]
        pieces = (fit.model_copy(update={"size": sizes[i], **stamps[i]}) for i, fit in enumerate(own))
        keys = (
            x for home, fit in zip(homes, pieces, strict=True) for x in _keys(home, fit, last.key_type, range(fit.size))
        )
        written = write_vocabulary(workspace, last.stem, dtypes.from_name(last.key_type), last.first_id, keys, 0, 0)
        if written.checksum != last.checksum:
            raise EtlError(f"the delta does not give the keys of {last.file} that its manifest promises")
        statistics[key] = last.model_copy(update={"rare": None, **stamp_of(f"{target}/{last.file}")})
    copy_files([PROFILE_FILE], base.folder, str(target))
    (target / MANIFEST_FILE).write_bytes(sealed(chain[-1].model_copy(update={"statistics": statistics})))
