"""Opens the vocabularies that a checkpoint lists."""

from collections.abc import Mapping
from dataclasses import replace

from orchestrator.checkpoint.records import File, IdMapping
from orchestrator.data.layout import Layout
from orchestrator.data.vocabulary import Vocabulary, VocabularyFile
from orchestrator.job.data import Role
from orchestrator.job.schema import Job


def vocabulary_of(location: str, ids: IdMapping | File, is_verified: bool = False) -> Vocabulary:
    """With `is_verified`, the files at `location` are copies whose checksums need no second look."""

    def as_listed(file: File) -> VocabularyFile:
        return VocabularyFile(file.key, None if is_verified else file.checksum)

    layers = [[ids]] if isinstance(ids, File) else [layer.files for layer in ids.layers]
    return Vocabulary(location, tuple(tuple(map(as_listed, files)) for files in layers))


def layout_with_ids(
    job: Job, location: str, ids: Mapping[str, IdMapping | File], role: Role = "train", marks_rare_ids: bool = True
) -> Layout:
    """Return the layout by which a run decodes its own data. Rare ids are marked where `unknown_rate` needs that."""
    vocabularies = {}
    for name, stored in ids.items():
        is_marked = marks_rare_ids and role == "train" and bool(job.tables[name].unknown_rate)
        vocabularies[name] = replace(vocabulary_of(location, stored), marks_rare_ids=is_marked)
    return Layout.of(job, vocabularies, role)
