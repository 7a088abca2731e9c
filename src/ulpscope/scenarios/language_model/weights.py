"""The operator's model: whether it may run, fetching it, and loading it."""

import atexit
import copy
import json
import os
import subprocess
import sys
import time
from concurrent.futures import Future, wait
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from threading import Lock
from typing import Any

import torch

from ulpscope.lab import InputError, Progress, Steps
from ulpscope.lab.pausing import on_own_thread
from ulpscope.ops.tensors import DTYPES
from ulpscope.service.faults import first_line
from ulpscope.service.settings import DEFAULT_LANGUAGE_MODEL, read_settings
from ulpscope.steps import T

DEFAULT_MEGABYTES = 272
# No pickles and no code, and none of the exports that repositories keep in folders.
_FILES: dict[str, Any] = {
    "allow_patterns": ["*.json", "*.safetensors", "merges.txt", "tokenizer.model"],
    "ignore_patterns": ["*/*"],
}
_POLL_SECONDS = 0.02
_TOKENIZERS = (("tokenizer.json",), ("tokenizer.model",), ("vocab.json", "merges.txt"))
# A thread can't be stopped, so a download gets a process of its own.
_DOWNLOAD = (
    "import json, sys, huggingface_hub; "
    "huggingface_hub.snapshot_download(sys.argv[1], **json.loads(sys.argv[2]))"
)
_DOWNLOADS: dict[str, "subprocess.Popen[bytes]"] = {}
# transformers replaces its own module as it loads. A second thread would be left with the old one.
_IMPORTING = Lock()


def why_not_live() -> str | None:
    if read_settings().language_model is None:
        return "live runs are turned off here (ULPSCOPE_LANGUAGE_MODEL)"
    if find_spec("transformers") is None:
        return 'live runs need one more package: pip install "transformers>=5"'
    return None


def model_source() -> str:
    if obstacle := why_not_live():
        raise InputError(obstacle)
    return os.path.expanduser(read_settings().language_model or "")


def model_label(source: str) -> str:
    """Visitors are not shown the server's folders."""
    return Path(source).name


def local_folder(source: str) -> str | None:
    """Where the model lies, if nothing needs downloading."""
    if os.path.isdir(source):
        return source
    from huggingface_hub import snapshot_download

    try:
        folder = Path(str(snapshot_download(source, local_files_only=True, **_FILES)))
    except (OSError, ValueError):
        return None
    return str(folder) if _is_whole(folder) else None


def _is_whole(folder: Path) -> bool:
    """A file appears only once it is complete, but a stopped download leaves some out."""

    def has(*names: str) -> bool:
        return all((folder / name).is_file() for name in names)

    try:
        index = json.loads((folder / "model.safetensors.index.json").read_bytes())
        shards = set(index["weight_map"].values())
    except (OSError, ValueError, KeyError):
        shards = {"model.safetensors"}
    return has("config.json", *shards) and any(has(*files) for files in _TOKENIZERS)


def download_megabytes(source: str) -> Steps[int]:
    """For any model but the default, this asks Hugging Face."""
    if source == DEFAULT_LANGUAGE_MODEL:
        return DEFAULT_MEGABYTES
    from huggingface_hub import snapshot_download

    asking = on_own_thread(lambda: snapshot_download(source, dry_run=True, **_FILES))
    files = yield from _waiting(asking, source, Progress(0, "Asking for the size"))
    return max(1, round(sum(each.file_size for each in files) / 1e6))


def fetch(source: str) -> Steps[str]:
    """The model's folder, after a download if need be. Other jobs run meanwhile."""
    if folder := local_folder(source):
        return folder
    from huggingface_hub import constants

    total = yield from download_megabytes(source)
    blobs = Path(constants.HF_HUB_CACHE, f"models--{source.replace('/', '--')}", "blobs")

    def progress() -> Progress:
        try:
            done = min(total, sum(each.stat().st_size for each in blobs.iterdir()) // 10**6)
        except OSError:  # files are renamed as they finish
            done = 0
        return Progress(done / total, f"Downloading the model: {done} of {total} MB")

    # A download outlives a run that is left or timed out, and the next run joins it.
    if source in _DOWNLOADS and _DOWNLOADS[source].poll() is not None:
        stop_download(source)
    while _download(source).poll() is None:
        time.sleep(_POLL_SECONDS)
        yield progress()
    if folder := local_folder(source):
        return folder
    raise InputError(
        f"the download of {model_label(source)} ended without a whole model in safetensors: try "
        "again, or check the network and ULPSCOPE_LANGUAGE_MODEL"
    )


def _download(source: str) -> "subprocess.Popen[bytes]":
    """It starts afresh if it was stopped while a run still wants it."""
    if (download := _DOWNLOADS.get(source)) is None:
        command = [sys.executable, "-c", _DOWNLOAD, source, json.dumps(_FILES)]
        download = _DOWNLOADS[source] = subprocess.Popen(command)
        atexit.register(download.kill)
    return download


def stop_download(source: str) -> None:
    if download := _DOWNLOADS.pop(source, None):
        download.kill()
        download.wait()


def import_transformers() -> Steps[None]:
    """It takes seconds, for which other jobs need not wait."""

    def load() -> None:
        with _IMPORTING:
            import transformers

            transformers.utils.logging.disable_progress_bar()
            for name in ("AutoTokenizer", "AutoModelForCausalLM", "LlamaModel"):
                getattr(transformers, name)  # each is loaded on its first use

    loading = on_own_thread(load)
    while not wait([loading], _POLL_SECONDS).done:
        yield Progress(0, "Loading transformers")
    loading.result()


@lru_cache(1)
def load_tokenizer(folder: str) -> Any:
    return _from_folder("AutoTokenizer", folder)


def load_model(folder: str, dtype: str, device: torch.device, attention: str = "sdpa") -> Any:
    """A model whose hooks and settings are the caller's own. Only its weights are shared."""
    shared = _shared_model(folder, dtype, device)
    model = copy.deepcopy(shared, {id(weight): weight for weight in shared.parameters()})
    model.set_attn_implementation(attention)
    return model


@lru_cache(3)  # both dtypes on a GPU, and one on the CPU for the float64 reference
def _shared_model(folder: str, dtype: str, device: torch.device) -> Any:
    model = _from_folder("AutoModelForCausalLM", folder, dtype=DTYPES[dtype], use_safetensors=True)
    return model.to(device)


def _from_folder(kind: str, folder: str, **options: Any) -> Any:
    import transformers

    try:
        return getattr(transformers, kind).from_pretrained(
            folder, local_files_only=True, trust_remote_code=False, **options
        )
    except (OSError, ValueError) as error:
        cause = first_line(error).replace(folder, "its folder")
        raise InputError(f"the model can't be loaded (ULPSCOPE_LANGUAGE_MODEL): {cause}") from None


def _waiting(outcome: Future[T], source: str, progress: Progress) -> Steps[T]:
    while not wait([outcome], _POLL_SECONDS).done:
        yield progress
    if error := outcome.exception():
        raise InputError(
            f"{model_label(source)} is not a folder here, and could not be fetched from "
            f"Hugging Face ({type(error).__name__}): check the network and ULPSCOPE_LANGUAGE_MODEL"
        )
    return outcome.result()
