"""The function that another process starts in runs patched, though it loads the plugin itself."""

import pytest

CORE = """
import multiprocessing

def start(name):
    from plug.entry import engine
    report = engine.apply()
    print(name, helper(), {str(outcome.status) for outcome in report}, flush=True)
    engine.revert()
    print(helper(), flush=True)

def helper(): return "helper"
def function(): start("function")
def unsent(): start("unsent")
def relayed(): start("relayed")

class Proc:
    @staticmethod
    def static(): start("static")
    @classmethod
    def bound(cls): start("bound")
    def method(self): start("method")
    def replaced(self): start("wrong")

class Worker(multiprocessing.get_context("spawn").Process):
    def run(self): start("run")
"""
CODE = """
import multiprocessing, toy.core

def hook(original, *args):
    print("hook", end=" ")
    return original(*args)

def patched(original): return "patched"
def other_name(self): toy.core.start("hook replaced")

def relay(original):
    child = multiprocessing.get_context("spawn").Process(target=original)
    child.start()
    child.join()
"""
ENTRY = """
from patchkit import *

def make(name, change, **fields):
    return Patch(id=name, target=f"toy.core:{name}", change=change, why="x", **fields)

hook = Wrap(Ref("plug.code:hook"))
wrapped = "function", "Proc.static", "Proc.bound", "Proc.method", "Worker.run"
engine = Engine(PatchSet(name="demo", host="toy", patches=[
    make("helper", Wrap(Ref("plug.code:patched"))),
    *(make(name, hook, guard=lambda context: True, requires="helper") for name in wrapped),
    make("Proc.replaced", Replace(Ref("plug.code:other_name"))),
    make("relayed", Wrap(Ref("plug.code:relay"))),
    make("unsent", Wrap(lambda original: original())),
]), "1")
"""


@pytest.fixture
def run(toy):
    toy.write("toy.core", CORE)
    toy.write("plug.code", CODE)
    toy.write("plug.entry", ENTRY)
    return lambda body: toy.run(
        f"""
        if __name__ == "__main__":
            import concurrent.futures, functools, multiprocessing
            from plug.entry import engine
            from toy import core

            def finish(child):
                child.start()
                child.join()
                assert child.exitcode == 0

            engine.apply()
            spawn, server = map(multiprocessing.get_context, ["spawn", "forkserver"])
            {body}
        """
    )


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("static", "finish(spawn.Process(target=core.Proc.static))"),
        ("bound", "finish(server.Process(target=functools.partial(core.Proc.bound)))"),
        ("method", "finish(spawn.Process(target=core.Proc().method))"),
        ("replaced", "finish(spawn.Process(target=core.Proc().replaced))"),
        ("run", "finish(core.Worker())"),
        (
            "function",
            "concurrent.futures.ProcessPoolExecutor(1, spawn).submit(core.function).result()",
        ),
    ],
)
def test_the_hook_runs_once_and_the_childs_engine_takes_the_patch_over(run, name, body):
    result = run(body)
    assert result.stdout.splitlines() == [f"hook {name} patched {{'applied'}}", "helper"]
    assert result.stderr == ""


def test_a_hook_can_start_a_process_in_the_original(run):
    assert run("core.relayed()").stdout.startswith("relayed patched")


def test_a_hook_that_cannot_be_pickled_is_warned_of(run):
    result = run(
        "finish(spawn.Process(target=core.unsent)); print(engine.report()['unsent'].warnings)"
    )
    assert "cannot be pickled" in result.stdout and "runs unpatched until" in result.stderr


def test_a_hook_that_does_not_load_in_the_child_is_logged_and_skipped(run, toy):
    toy.write("toy.core", CORE + "def function(): print('bare')")
    toy.write("plug.code", f"{CODE}assert multiprocessing.current_process().name == 'MainProcess'")
    result = run("finish(spawn.Process(target=core.function))")
    assert result.stdout == "bare\n" and "helper failed: loading plug.code:patched" in result.stderr
