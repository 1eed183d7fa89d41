import json
import os
import re
import stat
import subprocess
import sys

import pytest

from patchkit import Add, Replace, _status_files
from patchkit._cli import main
from support.toy_host import patch

SERVER = """
import multiprocessing, os, sys
from patchkit import *
import toy.core

engine = Engine(PatchSet(name="demo", host="toy", patches=[
    Patch(id="eager", target="toy.core:A", change=Add(1), why="x"),
    Patch(id="lazy", target="toy.late:A", change=Add(1), why="x"),
    Patch(id="work", target="toy.core:B", change=Add(1), why="x", phase="worker"),
]))

def serve(rank, ready, stop):
    if rank is not None:
        if rank == 1:
            os.environ["PATCHKIT_DISABLE"] = sys.argv[1]
        engine.role = f"worker {rank}"
        engine.apply("worker")
        import toy.late
    ready.release()
    stop.wait(60)

engine.role = "front end"
engine.apply()
context = multiprocessing.get_context("fork")
ready, stop = context.Semaphore(0), context.Event()
for rank in (None, 0, 1):
    context.Process(target=serve, args=(rank, ready, stop), name="EngineCore").start()
    ready.acquire(timeout=60)
print("ready", flush=True)
sys.stdin.read()
stop.set()
"""


@pytest.fixture
def serve(toy):
    toy.write("toy.core")
    toy.write("toy.late")
    toy.write("server", SERVER)

    def start(disabled_in_one_worker):
        server = subprocess.Popen(
            [sys.executable, "-m", "server", disabled_in_one_worker],
            env=toy.environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert server.stdout.readline() == b"ready\n"
        return server

    return start


def status(capsys):
    code = main(["status", "--json"])
    processes = json.loads(capsys.readouterr().out)["processes"]
    return code, {p["role"]: [entry["status"] for entry in p["patches"]] for p in processes}


def test_each_live_process_is_shown_and_cleans_up(serve, capsys):
    with serve(""):
        assert status(capsys) == (
            0,
            {
                "front end": ["applied", "pending", "skipped"],
                "EngineCore": ["applied", "pending", "skipped"],
                "worker 0": ["applied"] * 3,
                "worker 1": ["applied"] * 3,
            },
        )
    assert not list(_status_files.folder().iterdir())  # forked children clean up too
    assert status(capsys) == (0, {})


def test_a_killed_process_is_dropped(toy, serve, capsys):
    script = SERVER.partition("context =")[0] + "os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", script], env=toy.environment()).returncode == -9
    assert list(_status_files.folder().iterdir())
    assert status(capsys) == (0, {})
    assert not list(_status_files.folder().iterdir())


def test_a_parent_removes_the_reports_of_the_children_that_it_killed(toy, serve):
    kill = "for child in multiprocessing.active_children(): child.kill(); child.join()"
    toy.write("server", SERVER.replace("stop.set()", kill))
    with serve(""):
        assert len(list(_status_files.folder().iterdir())) == 4
    assert not list(_status_files.folder().iterdir())


def test_a_disagreement_between_peers_is_flagged(serve, capsys):
    with serve("work"):
        assert main(["status"]) == 1
        short = without_pids(capsys)
        assert main(["status", "--all"]) == 1
    assert short[0] == "Server: 4 processes, which disagree on 1"
    assert short[5:] == [
        "work: differs, applied in worker 0",
        "work: differs, disabled in worker 1: PATCHKIT_DISABLE lists work",
    ]
    assert "work - - applied disabled <- differs" in without_pids(capsys)


def without_pids(capsys):
    text = re.sub(r" \(\d+\)|(?<=Server) \d+", "", capsys.readouterr().out)
    return [" ".join(line.split()) for line in text.splitlines()]


def test_a_healthy_server_is_one_block_of_counts(serve, capsys):
    with serve(""):
        assert main(["status"]) == 0
    assert without_pids(capsys) == [
        "Server: 4 processes, which agree",
        "front end 1 applied, 1 pending, 1 skipped, 0 failed",
        "EngineCore 1 applied, 1 pending, 1 skipped, 0 failed",
        "worker 0 3 applied, 0 failed",
        "worker 1 3 applied, 0 failed",
    ]


def test_two_servers_are_compared_only_when_their_pids_are_named(serve, capsys, monkeypatch):
    with serve("") as one:
        monkeypatch.setenv("PATCHKIT_DISABLE", "eager")
        with serve("eager") as other:
            assert main(["status"]) == 0
            lines = without_pids(capsys)
            assert main(["status", "--pid", str(one.pid), "--pid", str(other.pid)]) == 1
    assert lines.count("Server: 4 processes, which agree") == 2
    assert lines[-1] == "eager: disabled: PATCHKIT_DISABLE lists eager"


def test_warnings_are_shown_and_explain_has_the_live_state(toy, capsys):
    toy.load("toy.core", "def f(): ...\nTABLE = {'f': f}")
    declared = patch("p", "toy.core:f", Replace(lambda: 1))
    toy.load("declared", "").PATCHES = toy.apply(declared).patch_set
    assert main(["status"]) == 0
    assert "p: warning: the original f is still a value of toy.core:TABLE" in without_pids(capsys)
    assert main(["explain", "p*", "--set", "declared:PATCHES"]) == 0
    assert any(line.startswith("live applied in MainProcess; the") for line in without_pids(capsys))


@pytest.fixture
def engine(toy):
    toy.load("toy.core", "")
    return toy.engine(patch("p", "toy.core:A", Add(1)))


def test_reports_are_private_and_a_torn_update_is_not_read(engine, capsys):
    engine.apply()
    (file,) = _status_files.folder().iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file.parent, file)] == [0o700, 0o600]
    with file.open("a") as stream:
        stream.write('{"patches": {"p": {"status": "fai')
    assert status(capsys) == (0, {"MainProcess": ["applied"]})


def test_a_report_of_an_earlier_process_with_the_same_pid_is_dropped(engine, capsys):
    engine.apply()
    (file,) = _status_files.folder().iterdir()
    birth = _status_files.birth(os.getpid())
    file.rename(file.with_name(file.name.replace(f"{os.getpid()}-{birth}-", f"{os.getpid()}-1-")))
    assert status(capsys) == (0, {})


def test_a_folder_that_others_can_enter_is_neither_written_nor_trusted(engine, capsys):
    _status_files.folder().mkdir(parents=True)
    _status_files.folder().chmod(0o777)
    assert engine.apply()["p"].status == "applied"
    assert not list(_status_files.folder().iterdir())
    assert main(["status"]) == 2 and "only this user" in capsys.readouterr().err


def test_a_place_that_cannot_be_written_does_not_hurt_the_host(engine, tmp_path, capsys):
    (tmp_path / "status").write_text("a file where the folder should be")
    assert engine.apply()["p"].status == "applied"
    assert capsys.readouterr().err == ""


def test_a_full_disk_does_not_hurt_the_host_and_leaves_no_outdated_report(toy):
    toy.write("toy.late")
    result = toy.run(
        """
        import resource
        from patchkit import *
        from patchkit._status_files import folder
        engine = Engine(PatchSet(name="demo", host="toy", patches=[
            Patch(id=name, target=f"{name}:A", change=Add(1), why="x")
            for name in ("json", "toy.late")
        ]))
        engine.apply()
        before = len(list(folder().iterdir()))
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
        import toy.late
        print(toy.late.A, before, len(list(folder().iterdir())))
        """,
        PYTHONDONTWRITEBYTECODE="1",
    )
    assert (result.stdout, result.stderr) == ("1 1 0\n", "")


def test_a_role_outranks_the_process_name_that_another_engine_reports(toy, capsys):
    toy.load("toy.core", "")
    engines = [toy.apply(patch(id, f"toy.core:{id}", Add(1)), name=id) for id in "abc"]
    engines[1].role = "front end"
    main(["status", "--json", "--pid", str(os.getpid())])
    assert [each["role"] for each in json.loads(capsys.readouterr().out)["processes"]] == [
        "front end"
    ]
