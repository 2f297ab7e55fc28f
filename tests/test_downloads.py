"""Downloads, from a server on loopback."""

import hashlib
import io
import json
import os
import subprocess
import zipfile
from pathlib import Path
from urllib.request import urlopen

import nltk
import pytest

from negaposi_recipe.data.triplets import triplet_dataset
from negaposi_recipe.metrics.rows import Row
from negaposi_recipe.metrics.scorer import Scorer
from negaposi_recipe.nlp import resources
from negaposi_recipe.utils.errors import UserError
from tests.support.runs import find_program
from tests.support.server import serve_http

ROWS = [Row("Ann Lee has a large car.", "Ann Lee has a big car.", "Ann Lee owns car")]


def zip_directory(directory, prefix):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for path in directory.rglob("*"):
            if path.is_file():
                archive.writestr(f"{prefix}/{path.relative_to(directory)}", path.read_bytes())
    return buffer.getvalue()


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """Hide both resources. Yield the server's files by path, its URL, and the real resources' paths."""
    real = resources.find_spacy_model("en_core_web_sm"), resources.find_wordnet(None)
    files = {}
    with serve_http(lambda path: (200, {}, files[path]) if path in files else (404, {}, b"")) as (address, _):
        monkeypatch.setenv("NEGAPOSI_HOME", str(tmp_path))
        monkeypatch.setattr(resources, "SPACY_RELEASES", address)
        monkeypatch.setattr(resources, "SYSTEM_WORDNET", tmp_path / "none")
        monkeypatch.setattr(nltk.data, "path", [])
        monkeypatch.setattr(nltk, "download", nltk.downloader.Downloader(f"{address}/index.xml").download)
        resources.load_wordnet.cache_clear()  # a reader lives only as long as its entry in that list
        yield files, address, *real
    resources.load_wordnet.cache_clear()


def test_without_the_resources_metrics_are_not_available_and_corruptions_stop(empty_cache, tokenizer):
    scores = Scorer("en_absent_sm")(ROWS)
    values = scores.get_values()
    assert [values[name] for name in ("meteor", "ef1", "ef1_lower", "unsupported")] == [None] * 4
    assert values["f1"] == pytest.approx(80)
    assert "python -m nltk.downloader wordnet" in scores.missing["meteor"]
    assert "python -m spacy download en_absent_sm" in scores.missing["ef1"]
    with pytest.raises(UserError, match="python -m spacy download en_absent_sm"):
        triplet_dataset(tokenizer, "demo", "entity", spacy_model="en_absent_sm")
    assert triplet_dataset(tokenizer, "demo", "sentence", spacy_model="en_absent_sm")[0].negatives


def test_settings_point_at_local_copies(empty_cache):
    *_, spacy_model, wordnet = empty_cache
    assert not Scorer(str(spacy_model), str(wordnet))(ROWS).missing


def test_the_resources_are_downloaded_from_upstream(empty_cache, monkeypatch):
    files, address, spacy_model, wordnet = empty_cache
    monkeypatch.setattr(nltk.downloader, "urlopen", urlopen)  # NLTK's own opens only public hosts
    release = "en_fetched_sm-3.8.0"
    files[f"/{release}/{release}-py3-none-any.whl"] = zip_directory(spacy_model, f"en_fetched_sm/{release}")
    files["/wordnet.zip"] = body = wordnet.read_bytes() if wordnet.is_file() else zip_directory(wordnet, "wordnet")
    sums = f'checksum="{hashlib.md5(body).hexdigest()}" sha256_checksum="{hashlib.sha256(body).hexdigest()}"'
    package = (
        f'id="wordnet" url="{address}/wordnet.zip" subdir="corpora" size="{len(body)}" unzipped_size="0" unzip="0"'
    )
    files["/index.xml"] = f"<nltk_data><packages><package {package} {sums}/></packages></nltk_data>".encode()
    expected = Scorer(str(spacy_model), str(wordnet))(ROWS)
    assert Scorer("en_fetched_sm")(ROWS) == expected
    files.clear()
    assert Scorer("en_fetched_sm")(ROWS) == expected


def run_command(address, tmp_path, *arguments):
    env = {**os.environ, "HF_ENDPOINT": address, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
    return subprocess.run([find_program("negaposi"), *arguments], env=env, capture_output=True, text=True, cwd=tmp_path)


@pytest.mark.parametrize(
    ("code", "advice"), [("GatedRepo", "hf auth login"), ("RepoNotFound", "Check the name"), (None, "the network")]
)
def test_a_failed_model_download_gives_a_short_error(tmp_path, code, advice):
    with serve_http(lambda path: (403 if code == "GatedRepo" else 404, {"X-Error-Code": code}, b"{}")) as (address, _):
        result = code and run_command(address, tmp_path, "triplets", "--config", "demo", "base_model=some/model")
    result = result or run_command(
        address, tmp_path, "triplets", "--config", "demo", "base_model=some/model"
    )  # now closed
    assert result.returncode == 1 and advice in result.stderr and len(result.stderr.splitlines()) <= 2


def test_a_hugging_face_dataset_by_name(tmp_path, tiny):
    commit = "0" * 40
    files = {
        f"{split}.jsonl": json.dumps({"q": f"{split}?", "chosen": "It is Ann.", "rejected": "It is Bo."}).encode()
        for split in ("train", "validation", "test")
    }

    def respond(path):
        name = Path(path.partition("?")[0]).name
        if name in files:
            return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[name]).hexdigest()}, files[name]
        if "/resolve/" in path or ("/tree/" in path and name != commit):
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        tree = [{"type": "file", "path": name, "size": len(body), "oid": commit} for name, body in files.items()]
        info = {"id": "some/pairs", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return 200, {}, json.dumps(tree if "/tree/" in path or "paths-info" in path else info).encode()

    with serve_http(respond) as (address, _):
        settings = f"base_model={tiny}", "dataset.source=some/pairs", "dataset.column_map.prompt=q"
        result = run_command(address, tmp_path, "triplets", "--config", "suppress", *settings)
    assert "It is [[Bo]]." in result.stdout and "1 train, 1 valid, 1 test" in result.stdout, result.stderr
