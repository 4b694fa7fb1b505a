"""Hub ids, through huggingface_hub's own client and a stand-in for the hub on loopback."""

import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from files import CHECKPOINTS, INDEX, WEIGHTS, read_tensors
from huggingface_hub import constants, file_download, hf_api, utils
from tensors import assert_close, tensor

from paddle_moe_ops.checkpoint import Checkpoint, CheckpointError, quantize_checkpoint
from paddle_moe_ops.cli import main
from paddle_moe_ops.nn import NVFP4MoE

pytestmark = pytest.mark.usefixtures("cpu")
ID, OLD, NEW = "owner/model", "a" * 40, "b" * 40
SHARDED, OTHER = CHECKPOINTS / "qwen3_moe_modelopt", CHECKPOINTS / "qwen3_moe_ct"
# Before 1.0, the client reads HF_HUB_OFFLINE only when it makes a session.
reset_sessions = getattr(utils, "reset_sessions", lambda: None)


class Hub(ThreadingHTTPServer):
    """One repository with two commits. `main` and the tag `v1` start at the old one."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits = {OLD: SHARDED, NEW: OTHER}
        self.refs = {"main": OLD, "v1": OLD}
        self.downloaded, self.after_download = [], lambda: None


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        is_listing = path.startswith("/api/")
        if is_listing:
            revision, file = path.partition("/revision/")[2] or "main", ""
        else:
            revision, _, file = path.removeprefix(f"/{ID}/resolve/").partition("/")
        commit = hub.refs.get(revision, revision)
        if commit not in hub.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        folder, headers = hub.commits[commit], {"X-Repo-Commit": commit}
        if is_listing:
            siblings = [{"rfilename": path.name} for path in folder.iterdir()]
            listing = {"id": ID, "sha": commit, "siblings": siblings}
            return self.reply(200, {}, json.dumps(listing).encode())
        if not (folder / file).is_file():
            return self.reply(404, headers | {"X-Error-Code": "EntryNotFound"})
        body = (folder / file).read_bytes()
        if self.command == "GET":
            hub.downloaded.append(file)
            hub.after_download()
        self.reply(200, headers | {"ETag": hashlib.sha256(body).hexdigest()}, body)

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    def loopback_only(host, *arguments, look_up=socket.getaddrinfo, **keywords):
        assert host == "127.0.0.1", "this huggingface_hub does not heed the settings below"
        return look_up(host, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    with Hub() as server:
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
            monkeypatch.setattr(file_download, name, value, raising=False)  # older ones copy them
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()
    reset_sessions()


def assert_is(block, folder, layer=0):
    expected = np.load(folder / "expected.npz")
    assert_close(block(tensor(expected["x"])), expected[f"layer{layer}.out"], "float32")


def test_only_the_shards_of_the_layer_are_fetched(hub):
    assert_is(NVFP4MoE.from_pretrained(ID, 1), SHARDED, 1)
    index = json.loads((SHARDED / INDEX).read_text())["weight_map"]
    needed = {file for name, file in index.items() if name.startswith("model.layers.1.")}
    assert {file for file in hub.downloaded if file.endswith(".safetensors")} == needed
    assert needed < set(index.values())


def test_a_push_between_two_files_does_not_mix_commits(hub):
    hub.after_download = lambda: hub.refs.update(main=NEW)
    checkpoint = Checkpoint(ID)
    for layer in (0, 1):
        assert_is(NVFP4MoE.from_pretrained(checkpoint, layer), SHARDED, layer)
    assert_is(NVFP4MoE.from_pretrained(ID, 0), OTHER)


@pytest.mark.parametrize("revision", ["v1", OLD])
def test_a_revision(hub, revision):
    hub.refs["main"] = NEW
    assert_is(NVFP4MoE.from_pretrained(ID, 0, revision=revision), SHARDED)


@pytest.mark.parametrize("how", ["function", "command", "pushed meanwhile"])
def test_quantize_takes_weights_and_other_files_from_one_commit(hub, tmp_path, monkeypatch, how):
    hub.commits[OLD], out = CHECKPOINTS / "mixtral_bf16", tmp_path / "out"
    if how == "pushed meanwhile":
        hub.after_download = lambda: hub.refs.update(main=NEW)
        quantize_checkpoint(ID, out)
    elif how == "function":
        hub.refs["main"] = NEW
        quantize_checkpoint(ID, out, revision="v1")
    else:
        hub.refs["main"] = NEW
        monkeypatch.setattr("signal.signal", lambda *_: None)  # leave pytest's handlers alone
        assert main(["quantize", ID, str(out), "--revision", "v1"]) == 0
    exported = json.loads((out / "expected_w4a16.json").read_text())  # the new commit has none
    assert exported.keys() <= read_tensors(out / WEIGHTS).keys()


def test_inspect(hub, capsys):
    hub.refs["main"] = NEW
    assert main(["inspect", ID, "--revision", "v1", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["commit"], report["layers"], report["files"]) == (OLD, [0, 1], 3)
    assert main(["inspect", ID]) == 0
    assert f"compressed-tensors NVFP4\ncommit:   {NEW}" in capsys.readouterr().out
    assert main(["inspect", ID, "--revision", "v2", "--json"]) == 1
    assert "did not give its config.json" in json.loads(capsys.readouterr().out)["problems"][0]


def test_offline_what_was_fetched_loads_and_the_rest_is_not_called_missing(hub, monkeypatch):
    NVFP4MoE.from_pretrained(ID, 1, revision="v1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    reset_sessions()
    assert_is(NVFP4MoE.from_pretrained(ID, 1, revision="v1"), SHARDED, 1)
    with pytest.raises(CheckpointError, match="did not give its model-0000"):
        NVFP4MoE.from_pretrained(ID, 0, revision="v1")


def test_a_revision_that_cannot_be_honoured(hub):
    with pytest.raises(CheckpointError, match=r"(?s)did not give its config.json: .*v2"):
        NVFP4MoE.from_pretrained(ID, 0, revision="v2")
    with pytest.raises(CheckpointError, match="revision is for a Hugging Face id"):
        NVFP4MoE.from_pretrained(SHARDED, 0, revision="v1")
    with pytest.raises(TypeError, match="give revision to its constructor"):
        NVFP4MoE.from_pretrained(Checkpoint(ID), 0, revision="v1")
