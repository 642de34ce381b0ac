"""Downloads files from the Hugging Face Hub, and loads their tensors into Flax modules.

`huggingface_hub` is imported inside functions, because it is slow to import and seldom needed.
"""

import contextlib
import functools
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from flax import nnx
from safetensors import SafetensorError, safe_open

from captioner.errors import InputError
from captioner.io.console import log_info

_FLOAT_DTYPES = ("F16", "BF16", "F32", "F64")


class MissingFileError(InputError):
    """The hub has the repository, but not the requested file."""


def fetch_file(repository: str, revision: str, file_name: str) -> str:
    """Returns the file's path in the local cache. On any hub error, a cached copy is used."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import RemoteEntryNotFoundError

    try:
        return hf_hub_download(repository, file_name, revision=revision)
    except RemoteEntryNotFoundError as error:
        raise MissingFileError(f"{repository} on Hugging Face has no {file_name}.") from error
    except Exception as error:  # each transport raises its own exception types
        with contextlib.suppress(ValueError):  # an invalid repository name
            cached_path = try_to_load_from_cache(repository, file_name, revision=revision)
            if isinstance(cached_path, str):
                return cached_path
        raise InputError(
            f"Cannot download {file_name} of {repository} from Hugging Face: {error}\n"
            "Run the same command to retry."
        ) from error


def has_file(repository: str, revision: str, file_name: str) -> bool:
    """Whether the repository has the file. Offline, or on a hub error, only cached files count."""
    from huggingface_hub import constants, try_to_load_from_cache

    cache_entry = try_to_load_from_cache(repository, file_name, revision=revision)
    if cache_entry is not None:
        return isinstance(cache_entry, str)  # otherwise it is the marker of a missing file
    return not constants.HF_HUB_OFFLINE and _exists_on_hub(repository, revision, file_name)


@functools.cache
def _exists_on_hub(repository: str, revision: str, file_name: str) -> bool:
    """Sends one HEAD request. `hf_hub_download` would retry an unreachable hub with backoff."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import HfHubHTTPError

    url = hf_hub_url(repository, file_name, revision=revision)
    try:
        get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:  # each transport raises its own exception types
        if isinstance(error, HfHubHTTPError) and error.response.status_code == HTTPStatus.NOT_FOUND:
            with contextlib.suppress(InputError):
                fetch_file(
                    repository, revision, file_name
                )  # marks the file as missing in the cache
        else:
            log_info(
                f"Cannot check Hugging Face for {file_name} of {repository} "
                f"({type(error).__name__}). Using only the cached files."
            )
        return False
    return True


def download_tensors(repository: str, revision: str, prefix: str) -> dict[str, np.ndarray]:
    """Calls `read_tensors` on the repository's `model.safetensors`."""
    return read_tensors(fetch_file(repository, revision, "model.safetensors"), prefix)


def read_tensors(path: str | Path, prefix: str) -> dict[str, np.ndarray]:
    """Returns the tensors whose names start with `prefix`, with `prefix` removed from the keys."""
    try:
        with safe_open(path, "numpy") as file:
            names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
            for name in names:
                dtype = file.get_slice(name).get_dtype()
                if name.endswith(".weight") and dtype not in _FLOAT_DTYPES:
                    raise InputError(
                        f"{name} in {path} has dtype {dtype}. Quantized weights are not supported."
                    )
            return {name.removeprefix(prefix): file.get_tensor(name) for name in names}
    except SafetensorError as error:
        raise InputError(f"{Path(path).resolve()} is corrupt, so delete it: {error}") from error


def build_with_weights[Module: nnx.Module](
    constructor: Callable[[], Module], get_tensor: Callable[[tuple], np.ndarray]
) -> Module:
    """Builds a module without initializing it, and sets each variable to `get_tensor(path)`."""
    graph, state = nnx.split(nnx.eval_shape(constructor))
    for path, variable in nnx.to_flat_state(state):
        variable.set_value(jnp.asarray(get_tensor(path)).astype(jnp.float32))
    return nnx.merge(graph, state)
