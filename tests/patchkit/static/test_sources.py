import base64
import hashlib
import os
import random
import subprocess
import sys
import zipfile

import pytest
from pip._internal.models.index import PyPI

from patchkit import Replace
from patchkit._static.sources.configuration import read_settings
from support.toy_host import patch
from support.toy_releases import host_files, wheel_bytes, write_files

MOD = {"mod.py": "X = 1"}


@pytest.fixture(autouse=True)
def _declared(gate):
    gate.declare(patch("p", "toy.mod:X", Replace(2), versions="<9"))


def versions(run):
    assert set(run.verdicts) == {"ok"}
    return [result["version"] for result in run.json["results"]]


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def assert_refused(run, cause):
    assert (run.status, run.out) == (2, "")
    assert cause in run.err


@pytest.mark.parametrize(
    ("files", "source"),
    [
        (host_files("1.5", MOD), "."),
        (host_files("1.5", MOD), "toy"),
        ({"toy/mod.py": "X = 1", "toy/_version.py": "__version__ = version = '1.5'"}, "."),
        ({"src/toy/mod.py": "X = 1", "pyproject.toml": '[project]\nversion = "1.5"'}, "."),
        ({"toy/mod.py": "X = 1", "PKG-INFO": "Name: toy\nVersion: 1.5"}, "."),
        ({"toy/mod.py": "X = 1"}, "toy@1.5"),
    ],
)
def test_a_folder_and_its_version(gate, tmp_path, files, source):
    assert versions(gate.check(write_files(tmp_path / "tree", files) / source)) == ["1.5"]


def test_a_tree_of_unknown_version_is_checked_with_a_warning(gate, tmp_path):
    run = gate.check(write_files(tmp_path / "tree", {"toy/mod.py": "X = 1"}))
    assert versions(run) == ["unknown"]
    assert "@VERSION" in run.err


def test_a_wheel(gate, tmp_path):
    write_files(tmp_path, {"any.whl": wheel_bytes(host_files("1.5", MOD))})
    assert versions(gate.check(tmp_path / "any.whl")) == ["1.5"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("no/such/folder", "is not an existing folder"),
        ("gone.whl", "is not an existing folder"),
        ("other==1.0", "on the host, toy"),
        ("site", "holds no package toy"),
    ],
)
def test_a_source_that_is_none(gate, monkeypatch, tmp_path, source, cause):
    monkeypatch.chdir(tmp_path)
    assert_refused(gate.check(source), cause)


def test_a_syntax_error_names_the_file_and_line(gate):
    assert_refused(gate.check(gate.release("1.0", mod="\ndef f(:")), "toy/mod.py:2: syntax error")


def test_a_syntax_error_in_a_file_that_is_not_needed_is_harmless(gate):
    assert versions(gate.check(gate.release("1.0", mod="X = 1", other="def f(:"))) == ["1.0"]


BAD_WHEELS = {
    "is not a wheel, or is corrupt": lambda: b"plain text",
    "is corrupt at toy/mod.py": lambda: wheel_bytes(host_files("1.0", MOD)).replace(b"X =", b"Y ="),
    "escapes the archive": lambda: wheel_bytes(host_files("1.0", {"../../out.py": ""})),
    "is too large": lambda: wheel_bytes(
        host_files("1.0", {"mod.py": bytes(33 * 2**20)}), zipfile.ZIP_DEFLATED
    ),
}


@pytest.mark.parametrize("cause", BAD_WHEELS)
def test_a_bad_archive_is_refused_and_leaves_no_cache(gate, index, cache, tmp_path, cause):
    name = index.add("1.0", content=BAD_WHEELS[cause]())
    assert_refused(gate.check(write_files(tmp_path, index.wheels) / name), cause)
    for index.ranges in (True, False):
        assert_refused(gate.check("toy==1.0"), cause)
    assert not files_in(cache)


@pytest.mark.parametrize("as_json", [True, False])
def test_a_range_takes_the_final_releases_that_are_not_yanked(gate, index, as_json):
    index.as_json = as_json
    for version in ("0.9", "1.0", "1.10", "1.2", "2.0rc1"):
        index.add(version, MOD)
    index.yanked.add(index.add("1.5", MOD))
    run = gate.check("toy>=1")
    assert versions(run) == ["1.0", "1.2", "1.10"]
    assert "fetching toy 1.2 (2 of 3)" in run.err
    assert versions(gate.check("toy==1.5", "toy==2.0rc1")) == ["1.5", "2.0rc1"]


@pytest.mark.parametrize("ranges", [True, False])
def test_compiled_parts_are_skipped_where_the_server_allows(gate, index, ranges):
    index.ranges = ranges
    blob = random.Random(0).randbytes(4 * 2**20)
    index.add("1.0", {"a.py": "", "_C.so": blob, "mod.py": "from toy._C import X"})
    gate.declare(patch("p", "toy.a:Y", Replace(2)), patch("q", "toy.mod:X", Replace(2)))
    assert gate.check("toy==1.0").verdicts == ["broken", "unknown"]
    assert (index.sent < len(blob) / 10) == ranges


def test_a_cached_release_needs_no_network_and_a_range_says_that_it_does(gate, index, monkeypatch):
    monkeypatch.setenv("PIP_RETRIES", "0")
    index.add("1.0", MOD)
    gate.check("toy==1.0")
    index.close()
    assert versions(gate.check("toy==1.0")) == ["1.0"]
    assert_refused(gate.check("toy>=1"), f"cannot reach {index.url}/toy/")


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"damaged",
        lambda data: data[:-30],
        lambda data: data.replace(b"toy/mod.py", b"toy/mud.py", 1),
        lambda data: b"toy/mud.py".join(data.rsplit(b"toy/mod.py", 1)),
        lambda data: data[: (at := data.index(b"toy/mod.py") + 11)] + b"\0\0" + data[at + 2 :],
    ],
    ids=["other", "cut", "a member's name", "the directory", "a member's content"],
)
def test_a_damaged_cache_is_filled_again(gate, index, cache, damage):
    index.add("1.0", MOD)
    gate.check("toy==1.0")
    [file] = files_in(cache)
    file.write_bytes(damage(file.read_bytes()))
    assert gate.check("toy==1.0").verdicts == ["ok"]


def test_an_unknown_version_lists_those_on_offer(gate, index):
    index.add("1.0", MOD)
    assert_refused(gate.check("toy==7"), f"matches toy==7 in {index.url}/toy/; the newest are 1.0")


@pytest.mark.parametrize("ranges", [True, False])
def test_an_interrupted_download_leaves_no_cache(gate, index, cache, ranges):
    index.add("1.0", MOD)
    index.ranges, index.truncate = ranges, True
    assert_refused(gate.check("toy==1.0"), "was cut short")
    assert not files_in(cache)


def test_a_whole_download_must_match_its_digest(gate, index):
    index.ranges = False
    index.digests[index.add("1.0", MOD)] = "0" * 64
    assert_refused(gate.check("toy==1.0"), "its sha256 digest is not")


def test_credentials_are_sent_and_never_shown(gate, index, monkeypatch):
    index.add("1.0", MOD)
    index.authorization = f"Basic {base64.b64encode(b'me:right').decode()}"
    monkeypatch.setenv("PIP_INDEX_URL", index.url.replace("//", "//me:wrong@"))
    run = gate.check("toy==1.0")
    assert_refused(run, "401")
    assert "wrong" not in run.err
    monkeypatch.setenv("PIP_INDEX_URL", index.url.replace("//", "//me:right@"))
    assert versions(gate.check("toy==1.0")) == ["1.0"]


def test_the_index_of_pips_file_and_of_uvs_variable(gate, index, monkeypatch, tmp_path):
    monkeypatch.delenv("PIP_INDEX_URL")
    write_files(tmp_path, {"pip.conf": f"[global]\nindex-url = {index.url}/a"})
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    assert read_settings().indexes[0] == f"{index.url}/a"
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("UV_DEFAULT_INDEX", f"mine={index.url}/b")
    monkeypatch.setenv("UV_INDEX", f"{index.url}/c")
    assert read_settings().indexes == (f"{index.url}/b", f"{index.url}/c")


def test_a_folder_of_links(gate, monkeypatch, tmp_path):
    wheel = wheel_bytes(host_files("1.0", MOD))
    write_files(tmp_path, {"links/toy-1.0-py3-none-any.whl": wheel})
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "links"))
    assert versions(gate.check("toy")) == ["1.0"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[tool.uv.index]\nurl = 'a'", "index must be a list of tables"),
        ("[[tool.uv.index]]\nurl = 1", "index must be a list of tables"),
        ("[tool.uv.pip]\nindex-url = ['a']", "index-url must be a string"),
        ("[tool.uv]\nextra-index-url = 'a'", "extra-index-url must be a list"),
        ("[tool.uv]\nfind-links = 'a'", "find-links must be a list"),
        ("[tool]\nuv = 1", "it is no table"),
    ],
)
def test_a_mistake_in_uvs_file_is_named(gate, monkeypatch, tmp_path, text, cause):
    monkeypatch.delenv("UV_NO_CONFIG")
    monkeypatch.chdir(write_files(tmp_path, {"pyproject.toml": text}))
    assert_refused(gate.check("toy==1.0"), f"{tmp_path / 'pyproject.toml'}: {cause}")


# It stops at the first process or connection, and prints which libraries for HTTP were loaded.
WATCHED_CHECK = """
import os, sys

def watch(event, arguments):
    if event in ("subprocess.Popen", "os.posix_spawn", "socket.getaddrinfo", "socket.connect"):
        print(event, arguments, file=sys.stderr, flush=True)
        os._exit(9)

sys.addaudithook(watch)
from patchkit._cli import main

status = main(["check", "--set", "watched:PATCHES", "--against", "toy==1.0"])
print("loaded:", *sorted({"unearth", "requests", "httpx2"} & set(sys.modules)))
sys.exit(status)
"""
WATCHED_SET = """
from patchkit import Patch, PatchSet, Replace
patch = Patch(id="p", target="toy.mod:X", change=Replace(2), why="A test.")
PATCHES = PatchSet(name="demo", host="toy", patches=[patch])
"""


@pytest.mark.parametrize("configured", [True, False])
def test_a_cached_release_costs_no_process_and_no_request(cache, monkeypatch, tmp_path, configured):
    monkeypatch.delenv("PIP_NO_INDEX")
    address = PyPI.simple_url
    if configured:
        address = "http://127.0.0.1:1/simple"
        monkeypatch.setenv("PIP_INDEX_URL", "http://me:secret@127.0.0.1:1/simple/")
    # Where 0.1.0 stored it, which asked pip for the default address.
    stored = f"releases/{hashlib.sha256(address.encode()).hexdigest()[:12]}/toy/1.0.zip"
    write_files(cache, {stored: wheel_bytes(host_files("1.0", MOD))})
    write_files(tmp_path, {"watched.py": WATCHED_SET})
    for _ in range(1 if configured else 2):  # the first run learns the default address
        command = [sys.executable, "-c", WATCHED_CHECK]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
    assert run.stdout.endswith("\nloaded:\n")
