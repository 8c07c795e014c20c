"""The encoder of a run: a hub model's revision, or a copy in the run directory."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from vnpipe.errors import InputError
from vnpipe.pipeline.extractors.encoders.files import (
    ALEXNET,
    COMMIT_HASH,
    WEIGHTS_NAME,
    EncoderFiles,
    download_hub_model,
    find_encoder,
)

_RUN_SUBDIRECTORY = "encoder"  # a run's copy of an encoder that cannot be downloaded by name


def list_run_files(files: EncoderFiles | None) -> dict[str, Path]:
    """Return the files to copy into a run, by their paths within it."""
    if files is None or files.name:
        return {}
    return {f"{_RUN_SUBDIRECTORY}/{name}": path for name, path in files.paths.items()}


def find_run_encoder(run_directory: Path, name: str, digest: str, revision: str) -> EncoderFiles:
    """Return the files with the `digest` that a run recorded, even if the hub's `main` changed."""
    local_copy = run_directory / _RUN_SUBDIRECTORY
    if name in ("", ALEXNET):
        candidates = iter([find_encoder(name or str(local_copy))])
    elif COMMIT_HASH.fullmatch(revision):
        candidates = iter([download_hub_model(name, revision)])
    else:
        candidates = _iter_revisions(name)
    for files in candidates:
        if files.digest == digest:
            return files
    raise InputError(
        f"{name or local_copy} is not the encoder that {run_directory} was trained with."
    )


def _iter_revisions(name: str) -> Iterator[EncoderFiles]:
    """Yield a hub model's revisions, cached ones first, for a run that recorded none."""
    from huggingface_hub import list_repo_commits, scan_cache_dir
    from huggingface_hub.errors import CacheNotFound

    with suppress(CacheNotFound):
        for repository in scan_cache_dir().repos:
            for revision in repository.revisions if repository.repo_id == name else ():
                weights_path = revision.snapshot_path / WEIGHTS_NAME
                yield EncoderFiles(name, weights_path, revision.commit_hash)
    yield download_hub_model(name)
    commits = []
    with suppress(Exception):  # the hub's client also raises its HTTP library's exceptions
        commits = list_repo_commits(name)
    for commit in commits:
        yield download_hub_model(name, commit.commit_id)
