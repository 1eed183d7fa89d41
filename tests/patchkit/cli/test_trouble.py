"""In CI, status 1 means findings. Any other trouble is one line and status 2."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from patchkit._cli import main
from support.toy_releases import Gate, host_files, write_files

DECLARED = """
from patchkit import *
patch = Patch(id="a", target="toy.mod:f", change=Replace(lambda: 2), why="Schön.")
PATCHES = PatchSet(name="demo", host="toy", patches=[patch], lock="demo.lock")
"""
SET = ["--set", "declared:PATCHES"]
PATCHKIT = [sys.executable, "-m", "patchkit"]


@pytest.fixture
def gate(toy, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(toy.root))
    monkeypatch.setenv("PATCHKIT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PATCHKIT_HOST_VERSION", "toy=1.0")
    (toy.root / "declared.py").write_text(DECLARED, "utf-8")
    return Gate(toy, tmp_path, capsys)


def assert_trouble(status, errors, words):
    *_, last = errors.splitlines()
    assert status == 2 and words in last and "error" in last and "Traceback" not in errors


COMMANDS = ["list", "explain a", "check --against .", "lock --against .", "status", "bisect true"]


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("source", ["raise SystemExit(1)", "1 / 0", "raise OSError('a\\nb')", "("])
def test_whatever_a_set_does_on_loading(gate, command, source):
    gate.toy.write("bad", source)
    run = gate.run(*command.split(), "--set", "bad:PATCHES")
    assert_trouble(run.status, run.err, "cannot load the set bad:PATCHES")


def test_a_broken_installed_set_is_named_and_the_others_are_listed(gate):
    points = "[patchkit.sets]\nbad = nowhere:PATCHES\ngood = declared:PATCHES\n"
    files = {"x-1.dist-info/METADATA": "Name: x\n", "x-1.dist-info/entry_points.txt": points}
    write_files(gate.toy.root, files)
    run = gate.run("list", "--json")
    assert "a" in [patch["id"] for patch in run.json["patches"]]
    assert_trouble(run.status, run.err, "nowhere:PATCHES")


def test_what_a_set_prints_stays_out_of_the_json(gate):
    gate.toy.write("loud", "import os\nprint('a')\nos.write(1, b'b')\nfrom declared import *")
    output = subprocess.check_output([*PATCHKIT, "list", "--json", "--set", "loud:PATCHES"])
    assert len(json.loads(output)["patches"]) == 1


@pytest.mark.parametrize(("redirect", "words"), [(">/dev/full", "No space"), (">&-", "closed")])
def test_output_that_cannot_be_written(gate, redirect, words):
    shell = ["sh", "-c", f'"$@" {redirect}', "sh", *PATCHKIT, "list", *SET]
    done = subprocess.run(shell, capture_output=True, text=True)
    assert_trouble(done.returncode, done.stderr, words)


def test_output_that_cannot_spell_a_letter(gate):
    ascii_only = {**os.environ, "PYTHONIOENCODING": "ascii"}
    assert b"Sch\\xf6n" in subprocess.check_output(
        [*PATCHKIT, "explain", "a", *SET], env=ascii_only
    )


def test_source_that_nests_deeply(gate):
    release = gate.release("1.0", mod=f"def f(): return {'+'.join('1' * 1500)}")
    assert gate.run("lock", *SET, "--against", release).status == 0
    assert gate.run("check", *SET, "--json", "--against", release).verdicts == ["ok"]


def test_audit_reads_files_that_cannot_be_imported_and_names_what_it_leaves_out(gate):
    gone = "import toy.gone\n"
    names = ("v0.1/a.py", "b.old.py", "my-script.py", ".hidden/c.py")
    plugin = write_files(gate.folder / "plugin", dict.fromkeys(names, gone))
    run = gate.run("audit", plugin, "--host", "toy", "--json", "--against", gate.release("1.0"))
    assert run.status == 1 and len(run.json["sites"]) == 3
    assert "not audited: .hidden (hidden)" in run.err


def test_locks_that_run_at_once_lose_nothing(gate):
    versions = [f"{n}.0" for n in range(1, 5)]
    files = {"mod.py": "def f(): return 1\n" + "x = 1\n" * 20_000}
    trees = [write_files(gate.folder / v, host_files(v, files)) for v in versions]
    runs = [subprocess.Popen([*PATCHKIT, "lock", *SET, "--against", tree]) for tree in trees]
    assert [run.wait() for run in runs] == [0] * len(runs)
    records = json.loads(Path("demo.lock").read_text())["sets"]["demo"]["a"]["toy.mod:f"]
    assert sorted(records) == versions


def test_a_damaged_body_in_the_cache_is_not_shown_and_is_written_again(gate):
    old, new = (gate.release(f"{n}.0", mod=f"def f(): return {n}") for n in (1, 2))
    gate.run("lock", *SET, "--against", old)
    (body,) = (gate.folder / "cache" / "bodies").iterdir()
    body.write_bytes(body.read_bytes()[:-3])
    assert "to see the diff" in gate.run("check", *SET, "--against", new).out
    gate.run("check", *SET, "--against", old)
    assert "-def f(): return 1" in gate.run("check", *SET, "--against", new).out


@pytest.mark.parametrize("typed", ["~/c", "$HOME/c", '"~/c"', " ${HOME}/c\r"])
def test_a_path_is_read_as_it_was_typed(gate, monkeypatch, typed):
    monkeypatch.setenv("HOME", str(gate.folder / "home"))
    monkeypatch.setenv("PATCHKIT_CACHE_DIR", typed)
    gate.run("lock", *SET, "--against", gate.release("1.0", mod="def f(): ..."))
    assert (gate.folder / "home" / "c" / "bodies").is_dir()


@pytest.mark.parametrize(
    ("typed", "host", "warning"),
    [
        ("other = 1.0, toy = 2.0", "toy 2.0", "'other' is the host of no set"),
        ("toy==2.0", "toy 2.0", ""),
        ("'TOY 2.0'", "toy 2.0", ""),
        ("2.0", "toy 2.0", ""),
        ("tyo=2.0", "toy (not installed)", "did you mean 'toy'"),
        ("toy=latest", "toy (not installed)", "is not of the form toy=1.2.3"),
    ],
)
def test_a_hosts_version_is_read_as_it_was_typed(gate, monkeypatch, typed, host, warning):
    monkeypatch.setenv("PATCHKIT_HOST_VERSION", typed)
    run = gate.run("explain", "a", *SET, "--json")
    assert run.json["patches"][0]["host"] == host
    assert warning in run.err if warning else not run.err


def test_a_misspelt_variable_is_named(gate, monkeypatch):
    monkeypatch.setenv("PATCHKIT_DISABLED", "a")
    assert "PATCHKIT_DISABLED has no effect (did you mean" in gate.run("list", *SET).err


@pytest.mark.parametrize("period", [2, 3])
def test_bisect_calls_a_flaky_command_flaky(gate, period):
    script = f"echo >>runs; test $(( ($(wc -l <runs) - 1) % {period} )) != 0"
    run = gate.run("bisect", *SET, "--json", "--", "sh", "-c", script)
    assert (run.json["outcome"], run.json["culprits"]) == ("flaky", [])
    assert_trouble(run.status, run.err, "the command is flaky")


def test_bisect_bounds_its_runs(gate):
    script = 'echo >>runs; test -n "$PATCHKIT_DISABLE"'
    run = gate.run("bisect", *SET, "--json", "--max-runs", "3", "--", "sh", "-c", script)
    assert (run.json["outcome"], Path("runs").read_text()) == ("gave-up", "\n" * 3)
    assert_trouble(run.status, run.err, "--max-runs allows more")
    assert main(["bisect", *SET, "--", "sh", "-c", script]) == 1


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGKILL])
def test_a_signalled_bisect_takes_its_command_along(gate, how):
    command = ["sh", "-c", "sleep 60 & echo $!; wait"]
    bisect = subprocess.Popen(
        [*PATCHKIT, "bisect", *SET, "--show-output", "--", *command],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: [
            signal.signal(s, signal.SIG_DFL) for s in (signal.SIGINT, signal.SIGHUP)
        ],
    )
    with bisect:
        sleeper = next(int(line) for line in bisect.stderr if line.strip().isdigit())
        bisect.send_signal(how)
    assert bisect.returncode not in (0, 1)
    with suppress(FileNotFoundError, ProcessLookupError):
        for _ in range(500):
            if " Z " in Path(f"/proc/{sleeper}/stat").read_text():
                return
            time.sleep(0.02)
        os.kill(sleeper, signal.SIGKILL)
        pytest.fail("the command outlived bisect")
