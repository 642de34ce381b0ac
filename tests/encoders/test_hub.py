"""Downloads and the cache fallback, against a loopback server that imitates the hub."""

import hashlib
import http.server
import json
import shutil
import threading
import time

import pytest
from huggingface_hub import constants
from safetensors.numpy import load_file

from captioner import checkpoints
from captioner.encoders import hub
from captioner.encoders.preprocessing import Preprocessing
from captioner.encoders.repository import Repository
from captioner.errors import InputError
from captioner.models.pretrained.tokenizer import BpeTokenizer
from tests.pretrained import tiny

NAME, REVISION = "owner/model", "0" * 40


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves the files in `server.directory`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = server.directory / self.path.rpartition("/")[2]
            content = path.read_bytes() if path.exists() else b""
            server.request_count += 1
            self.send_response(server.error_status or (200 if path.exists() else 404))
            self.send_header("X-Repo-Commit", REVISION)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", len(content))
            if server.error_code or not (path.exists() or server.error_status):
                self.send_header("X-Error-Code", server.error_code or "EntryNotFound")
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD()[: server.max_body_bytes])

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.directory = tiny.write_model(tmp_path / "served")
        server.error_status = server.error_code = server.max_body_bytes = None
        server.request_count = 0
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        url_template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)  # overrides the environment
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # skips the retry backoff
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        hub._exists_on_hub.cache_clear()
        yield server
        server.shutdown()


def load_repository():
    """Reads every file that a model needs, and returns what was read."""
    repository = Repository.open(NAME)
    repository.check_has_no_adapter()
    tokenizer, preprocessing = (
        BpeTokenizer(repository, True),
        Preprocessing.from_repository(repository),
    )
    return repository, repository.read_tensors().keys(), tokenizer.eos, preprocessing


def test_interrupted_download_raises_input_error(server):
    server.max_body_bytes = 0
    with pytest.raises(InputError, match=f"Cannot download model.safetensors of {NAME} .*0 bytes"):
        hub.download_tensors(NAME, REVISION, "")


def test_corrupt_download_raises_input_error(server):
    (server.directory / "model.safetensors").write_bytes(b"x" * 100)
    with pytest.raises(InputError, match="is corrupt"):
        hub.download_tensors(NAME, REVISION, "")


@pytest.mark.parametrize("failure", ["offline", 401, 429, 503, "RevisionNotFound"])
def test_cached_sharded_model_loads_without_the_hub(server, tmp_path, monkeypatch, failure):
    expected_names = load_file(server.directory / "model.safetensors").keys()
    tiny.shard_weights(server.directory)
    (server.directory / "generation_config.json").unlink()
    expected = load_repository()
    assert expected[1] == expected_names

    # `hf download` leaves no markers of the files that a repository lacks.
    shutil.rmtree(next(tmp_path.glob("cache/*/.no_exist")))
    hub._exists_on_hub.cache_clear()
    if failure == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    elif failure == "RevisionNotFound":
        server.error_status, server.error_code = 404, failure
    else:
        server.error_status = failure
    assert load_repository() == expected


def test_missing_file_is_requested_in_only_one_process(server):
    assert not hub.has_file(NAME, REVISION, "adapter_config.json")
    hub._exists_on_hub.cache_clear()
    server.request_count = 0
    assert not hub.has_file(NAME, REVISION, "adapter_config.json")
    assert server.request_count == 0


def test_uncached_weights_are_an_error_offline(server, monkeypatch):
    repository = Repository.open(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"no model\.safetensors that is cached"):
        repository.read_tensors()


@pytest.mark.parametrize("has_config", [True, False])
def test_adapter_on_the_hub_is_rejected(server, has_config):
    (server.directory / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    if not has_config:
        (server.directory / "config.json").unlink()
    with pytest.raises(InputError, match=r"has adapter_config\.json"):
        checkpoints.load(NAME)
