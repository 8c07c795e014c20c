"""Locating a pretrained encoder: on the Hugging Face hub, in torchvision, or on disk.

Every source is resolved to a config.json and a model.safetensors. Code and pickled objects that
are distributed with a model are never run.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from vnpipe.errors import InputError
from vnpipe.execution.process.cache_directory import get_cache_directory
from vnpipe.stores.files import compute_file_digest, open_atomic_writer
from vnpipe.stores.json_files import read_json, write_json

if TYPE_CHECKING:
    from torch import Tensor

ALEXNET = "alexnet"
CONFIG_NAME, WEIGHTS_NAME = "config.json", "model.safetensors"
PROCESSOR_CONFIG_NAME = "preprocessor_config.json"
FILE_NAMES = CONFIG_NAME, WEIGHTS_NAME, PROCESSOR_CONFIG_NAME
_MAX_HUB_TIMEOUT_SECONDS = 86_400
COMMIT_HASH = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class EncoderFiles:
    name: str  # the name to download it by, or "" for local files
    weights_path: Path
    revision: str = ""  # the hub's commit hash

    def __str__(self) -> str:
        return self.name or str(self.weights_path)

    @cached_property
    def paths(self) -> dict[str, Path]:
        """The files that exist, by their standard names."""
        paths = {WEIGHTS_NAME: self.weights_path} | {
            name: self.weights_path.with_name(name) for name in (CONFIG_NAME, PROCESSOR_CONFIG_NAME)
        }
        return {name: path for name, path in paths.items() if path.is_file()}

    @cached_property
    def digest(self) -> str:
        file_digests = "".join(map(compute_file_digest, self.paths.values()))
        return xxhash.xxh3_128_hexdigest(file_digests.encode())

    @cached_property
    def model_config(self) -> dict[str, Any]:
        """config.json, with a multimodal model's vision settings at the top level."""
        config = read_json(self.paths[CONFIG_NAME])
        return (config.get("vision_config") or {}) | config

    @property
    def is_alexnet(self) -> bool:
        return self.model_config.get("model_type") == ALEXNET

    @property
    def frame_count(self) -> int | None:
        """The number of frames that a video encoder takes. None for an image encoder."""
        return self.model_config.get("num_frames")


def find_encoder(name: str) -> EncoderFiles:
    """Return the files of `name`: a path, `alexnet`, `owner/model` or `owner/model@revision`."""
    path = Path(name).expanduser()
    if path.suffix in (".pth", ".pt", ".safetensors") and path.is_file():
        has_config = path.suffix == ".safetensors" and path.with_name(CONFIG_NAME).exists()
        return EncoderFiles("", path if has_config else _convert_alexnet(path))
    if path.exists():
        files = EncoderFiles("", path / WEIGHTS_NAME)
    elif name == ALEXNET:
        files = EncoderFiles(name, _download_alexnet())
    else:
        files = download_hub_model(*name.split("@", 1))
    return require_complete_files(files, name)


def require_complete_files(files: EncoderFiles, name: str) -> EncoderFiles:
    """Return `files`. Raise `InputError` if the encoder `name` lacks its weights or its config."""
    if not {WEIGHTS_NAME, CONFIG_NAME} <= files.paths.keys():
        raise InputError(
            f"The encoder {name} needs {WEIGHTS_NAME} and {CONFIG_NAME} in one directory. "
            "Other weight formats can run code, so they are not opened."
        )
    return files


def download_hub_model(name: str, revision: str | None = None) -> EncoderFiles:
    """Return the files of a hub model. A commit that is already cached needs no connection."""
    try:
        snapshot = find_cached_commit(name, revision) or _download_snapshot(name, revision)
    except Exception as error:  # the hub's client also raises its HTTP library's exceptions
        label = f"{name}@{revision}" if revision else name
        raise InputError(f"The encoder {label} {_describe_download_error(error)}") from error
    return EncoderFiles(name, snapshot / WEIGHTS_NAME, revision=snapshot.name)


def find_cached_commit(name: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    if not COMMIT_HASH.fullmatch(revision or ""):
        return None
    weights_path = try_to_load_from_cache(name, WEIGHTS_NAME, revision=revision)
    if not isinstance(weights_path, str):
        return None
    files = EncoderFiles(name, Path(weights_path))
    is_complete = CONFIG_NAME in files.paths and (
        PROCESSOR_CONFIG_NAME in files.paths or "pretrained_cfg" in files.model_config  # timm's
    )
    return files.weights_path.parent if is_complete else None


def _download_snapshot(name: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    with disable_progress_bars(), _limit_hub_timeout():
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(FILE_NAMES)))


def _describe_download_error(error: Exception) -> str:
    from huggingface_hub import errors

    match error:
        case errors.GatedRepoError():
            return "is gated. Accept its terms on the Hugging Face hub, then run `hf auth login`."
        case errors.HFValidationError():
            return "is neither an existing directory nor a hub name of the form owner/model."
        case errors.RepositoryNotFoundError() | errors.RevisionNotFoundError():
            return (
                "is not on the Hugging Face hub, and is not a directory. Check its name. "
                "For a private model, run `hf auth login`."
            )
    return (
        f"is not cached, and the download from the hub failed ({type(error).__name__}). Check its "
        "name. Without a connection, download it elsewhere, then copy the Hugging Face cache here "
        "or name the model's directory."
    )


@contextmanager
def _limit_hub_timeout() -> Iterator[None]:
    """Limit HF_HUB_ETAG_TIMEOUT. It overrides any argument, and overflows `poll` at 2**31 ms."""
    from huggingface_hub import constants

    timeout_seconds = constants.HF_HUB_ETAG_TIMEOUT
    constants.HF_HUB_ETAG_TIMEOUT = min(timeout_seconds, _MAX_HUB_TIMEOUT_SECONDS)
    try:
        yield
    finally:
        constants.HF_HUB_ETAG_TIMEOUT = timeout_seconds


def _download_alexnet() -> Path:
    """Return the path of a cached safetensors copy of torchvision's ImageNet weights."""
    from torchvision.models import AlexNet_Weights

    weights = AlexNet_Weights.IMAGENET1K_V1
    cache_path = get_cache_directory(ALEXNET, "imagenet") / WEIGHTS_NAME
    if not cache_path.exists():
        try:
            _save_alexnet(weights.get_state_dict(check_hash=True, weights_only=True), cache_path)
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"AlexNet's weights cannot be downloaded ({type(error).__name__}). Download "
                f"{weights.url} elsewhere, and pass that file to --encoder."
            ) from error
    return cache_path


def _convert_alexnet(weights_path: Path) -> Path:
    """Return the path of a cached safetensors copy of the AlexNet state dict at `weights_path`."""
    import torch
    from safetensors.torch import load_file
    from torchvision.models import alexnet

    cache_path = get_cache_directory(ALEXNET, compute_file_digest(weights_path)) / WEIGHTS_NAME
    if not cache_path.exists():
        try:
            if weights_path.suffix == ".safetensors":
                state_dict = load_file(weights_path)
            else:
                state_dict = torch.load(weights_path, "cpu", weights_only=True)
            with torch.device("meta"):
                alexnet().load_state_dict(state_dict, assign=True)
        except Exception as error:
            raise InputError(
                f"{weights_path} is not a state dict of torchvision's AlexNet. "
                f"Any other encoder needs {WEIGHTS_NAME} and {CONFIG_NAME} in one directory."
            ) from error
        _save_alexnet(state_dict, cache_path)
    return cache_path


def _save_alexnet(state_dict: Mapping[str, Tensor], path: Path) -> None:
    from safetensors.torch import save

    write_json(path.with_name(CONFIG_NAME), {"model_type": ALEXNET})
    with open_atomic_writer(path) as file:
        file.write(save(dict(state_dict)))
