"""Fork, spawn and pickle."""

import json

import pytest


@pytest.fixture(autouse=True)
def _plugin(toy):
    toy.write("toy.core", "def f(): return 'f'\nclass C:\n  def m(self): return 'm'")
    toy.write("toy.late", "def f(): return 'f'")
    toy.write(
        "plug.code",
        """
        from toy.core import C
        def hook(original, *args): return f"a({original(*args)})"
        class New(C):
            def m(self): return "new"
        """,
    )
    toy.write(
        "plug.entry",
        """
        from patchkit import *
        def make(id, target, change): return Patch(id=id, target=target, change=change, why="x")
        engine = Engine(PatchSet(name="demo", host="toy", patches=[
            make("f", "toy.core:f", Wrap(Ref("plug.code:hook"))),
            make("late", "toy.late:f", Wrap(Ref("plug.code:hook"))),
            make("class", "toy.core:C", Replace(Ref("plug.code:New"))),
        ]))
        """,
    )


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_patches_and_pickled_targets_are_in_effect_in_a_child_that_loads_the_plugin(toy, method):
    result = toy.run(
        f"""
        import json, multiprocessing
        from plug.entry import engine

        def child(function, cls):
            engine.apply()
            import toy.late
            print(json.dumps([toy.core.f(), toy.late.f(), function(), cls().m()]))

        engine.apply()
        if __name__ == "__main__":
            import toy.core
            context = multiprocessing.get_context({method!r})
            process = context.Process(target=child, args=(toy.core.f, toy.core.C))
            process.start()
            process.join()
        """
    )
    assert json.loads(result.stdout) == ["a(f)", "a(f)", "a(f)", "new"]


def test_a_replacement_and_a_wrap_arrive_patched_in_a_child_that_loads_no_plugin(toy):
    result = toy.run(
        """
        import multiprocessing

        def child(function, cls):
            print(function(), cls().m())

        if __name__ == "__main__":
            from plug.entry import engine
            engine.apply()
            from toy.core import C, f
            process = multiprocessing.get_context("spawn").Process(target=child, args=(f, C))
            process.start()
            process.join()
        """
    )
    assert result.stdout.split() == ["a(f)", "new"]


def test_apply_does_not_hang_in_a_child_forked_while_a_thread_imports_a_replacement(toy):
    toy.write(
        "plug.code",
        """
        import __main__
        __main__.entered.set()
        __main__.proceed.wait(20)
        def hook(original): return f"a({original()})"
        class New: ...
        """,
    )
    result = toy.run(
        """
        import os, signal, threading, toy.core
        from plug.entry import engine

        entered, proceed = threading.Event(), threading.Event()
        thread = threading.Thread(target=engine.apply)
        thread.start()
        entered.wait(20)
        if (pid := os.fork()) == 0:
            signal.alarm(20)
            print(engine.apply()["f"], flush=True)
            os._exit(0)
        os.waitpid(pid, 0)
        proceed.set()
        thread.join()
        print(toy.core.f())
        """
    )
    assert result.stdout.splitlines() == [
        "f pending: waits for plug.code to finish importing",
        "a(f)",
    ]
