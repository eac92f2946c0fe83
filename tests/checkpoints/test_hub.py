"""Loading by hub name: the real client, against a small hub on this machine's loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import chex
import pytest

import jaxspec as js
from jaxspec.checkpoints import checkpoint
from tests.checkpoints.files import EMBEDDING, llama_tensors, write_llama
from tests.checkpoints.published_drafters import write_eagle
from tests.models.tiny import random_heads, tiny_model
from tests.tokenizer_files import byte_level, write

client = pytest.importorskip("huggingface_hub")
constants = pytest.importorskip("huggingface_hub.constants")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

NAME, INDEX = "owner/model", "model.safetensors.index.json"
FIRST, SECOND = "a" * 40, "b" * 40


class Hub(ThreadingHTTPServer):
    """Serves a folder for each commit.

    Attributes:
        heads: The commits that `main` means to the coming requests; the last one stays.
        answers: How many more requests are answered. The later ones stall.
    """

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.heads, self.answers = root, [FIRST], float("inf")
        self.closing, self.downloads = threading.Event(), []

    def resolve(self, revision):
        if revision != "main":
            return revision
        return self.heads.pop(0) if len(self.heads) > 1 else self.heads[0]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if NAME not in path:
            return self.send_error(404)
        hub.answers -= 1
        if hub.answers < 0:
            return hub.closing.wait()
        revision, _, file = path.split(f"{NAME}/")[1].partition("/")[2].partition("/")
        folder = hub.root / hub.resolve(revision)
        if file:
            body = (folder / file).read_bytes()
            hub.downloads += [file] * (self.command == "GET")
        else:
            files = [x.relative_to(folder).as_posix() for x in folder.rglob("*") if x.is_file()]
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": NAME, "sha": folder.name, "siblings": siblings}).encode()
        self.send_response(200)
        self.send_header("X-Repo-Commit", folder.name)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return self.wfile.write(body * (self.command == "GET"))

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = Hub(tmp_path)
    address = f"http://127.0.0.1:{server.server_port}"
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    values = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template}
    values |= {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": False}
    for name, value in (values | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    write_llama(tmp_path / FIRST)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.closing.set()
    server.shutdown()
    server.server_close()


def assert_loads(hub, commit, **options):
    chex.assert_trees_all_equal(js.load_model(NAME, **options), js.load_model(hub.root / commit))


def test_a_cached_model_loads_when_the_hub_stalls(hub, monkeypatch):
    assert_loads(hub, FIRST)
    hub.answers = 1
    assert_loads(hub, FIRST)
    monkeypatch.setattr(checkpoint, "_SECONDS_BEFORE_CACHE", 0.05)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    assert_loads(hub, FIRST)
    assert_loads(hub, FIRST, revision=FIRST)
    assert hub.answers == -2


def test_a_stalled_hub_is_named_if_the_cache_lacks_something(hub, monkeypatch):
    js.load_sampling_params(NAME)
    hub.answers = 0
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.05)
    with pytest.raises(FileNotFoundError, match=r"cached copy .* lacks model\.safe.* timed out"):
        js.load_model(NAME)
    with pytest.raises(FileNotFoundError, match=r"could not be fetched from the hub: .*timed out"):
        js.load_model(NAME, revision="other")


def test_all_files_come_from_one_commit(hub):
    tensors = llama_tensors() | {EMBEDDING: -llama_tensors()[EMBEDDING]}
    write_llama(hub.root / SECOND, {"rope_theta": 500}, tensors)
    hub.heads = [FIRST, SECOND]
    drafter = js.load_drafter(NAME, tiny_model())
    chex.assert_trees_all_equal(drafter.model, js.load_model(hub.root / FIRST))
    hub.heads = [FIRST, SECOND]
    assert_loads(hub, FIRST)
    assert_loads(hub, SECOND)
    assert client.try_to_load_from_cache(NAME, "config.json").endswith(f"{SECOND}/config.json")


def test_a_tokenizer_comes_from_one_commit_and_then_from_the_cache(hub, monkeypatch):
    pytest.importorskip("transformers")
    write(hub.root / FIRST, tokenizer=byte_level())
    write_llama(hub.root / SECOND)
    hub.heads = [FIRST, SECOND]
    ids = js.load_tokenizer(NAME).encode("go")
    hub.answers = 0
    monkeypatch.setattr(checkpoint, "_SECONDS_BEFORE_CACHE", 0.05)
    assert js.load_tokenizer(NAME).encode("go") == ids


def test_only_a_pattern_with_a_slash_reaches_into_a_folder(hub):
    (hub.root / FIRST / "more").mkdir()
    (hub.root / FIRST / "more/a.json").write_text("{}")
    source = checkpoint.CheckpointSource(NAME)
    assert not (source.fetch(["*.json"]) / "more").exists()
    assert (source.fetch(["more/*.json"]) / "more/a.json").is_file()


@pytest.mark.parametrize("index", ["{", '{"weight_map": {"a": "gone.safetensors"}}'])
def test_a_stale_index_is_neither_followed_nor_fetched(hub, index):
    (hub.root / FIRST / INDEX).write_text(index)
    assert_loads(hub, FIRST)
    assert hub.downloads == ["config.json", "model.safetensors"]


def test_shards_and_adapters(hub):
    folder = hub.root / FIRST
    wanted = js.load_model(folder)
    (folder / "model.safetensors").rename(folder / "part[1].safetensors")
    shards = dict.fromkeys(llama_tensors(), "part[1].safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": shards}))
    (folder / "adapter_config.json").write_text("{}")
    with pytest.warns(UserWarning, match=r"adapter_config\.json"):
        chex.assert_trees_all_equal(js.load_model(NAME), wanted)


def test_heads(hub):
    shutil.rmtree(hub.root / FIRST)
    js.save_heads(random_heads(), hub.root / FIRST)
    chex.assert_trees_all_equal(js.load_drafter(NAME, tiny_model()).heads, random_heads())


def test_the_error_for_a_pickled_drafter_gives_the_download_and_the_conversion(hub):
    folder = write_eagle(hub.root / FIRST)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    steps = f"`hf download {NAME} --revision {FIRST} --local-dir model`, then `python -c .* model`"
    with pytest.raises(FileNotFoundError, match=steps):
        js.load_drafter(NAME, tiny_model())
    assert hub.downloads == ["config.json"]
