import json
import os
import re
from pathlib import Path

import pytest

import patchkit
from patchkit import Add, env_flag, env_list, get_logger
from support.toy_host import patch

PATCHES = [
    patch("moe.router", "toy.core:A", Add(1)),
    patch("moe.topk", "toy.core:B", Add(1), requires="moe.router"),
    patch("future", "toy.core:C", Add(1), versions=">=2"),
]


@pytest.mark.parametrize("default", [True, False])
@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        *[(text, False) for text in ("0", "False", "off")],
        *[(text, True) for text in ("1", "TRUE", " yes ", "'on'")],
        *[(text, None) for text in ("", "banana")],
    ],
)
def test_one_parser_reads_every_flag(monkeypatch, capsys, text, meaning, default):
    monkeypatch.setenv("SOME_FLAG", text)
    assert env_flag("SOME_FLAG", default) is (default if meaning is None else meaning)
    assert ("SOME_FLAG='banana'" in capsys.readouterr().err) == (text == "banana")


def test_lists_take_any_separator_case_and_quotes(monkeypatch):
    monkeypatch.setenv("SOME_LIST", " 'A.b', \"c\";;d*\n e ")
    assert env_list("SOME_LIST") == ("a.b", "c", "d*", "e")


@pytest.mark.parametrize(
    ("variables", "statuses"),
    [
        ({}, "applied applied skipped"),
        ({"PATCHKIT_DISABLE": "MOE.*"}, "disabled disabled skipped"),
        ({"PATCHKIT_DISABLE": "moe.router"}, "disabled skipped skipped"),
        ({"PATCHKIT_DISABLE": "all", "PATCHKIT_ONLY": "*"}, "disabled disabled disabled"),
        ({"PATCHKIT_ONLY": "moe.router"}, "applied disabled disabled"),
        ({"PATCHKIT_FORCE": "future"}, "applied applied applied"),
        ({"PATCHKIT_HOST_VERSION": "other=0.5, Toy=2.1"}, "applied applied applied"),
        ({"TOY_VERSION": "2.0"}, "applied applied applied"),
        ({"TOY_VERSION": "2.0", "PATCHKIT_HOST_VERSION": "toy==1.5"}, "applied applied skipped"),
    ],
)
def test_the_environment_selects_patches(toy, monkeypatch, variables, statuses):
    toy.load("toy.core", "")
    for name, value in {"TOY_VERSION": "1.0", **variables}.items():
        monkeypatch.setenv(name, value)
    report = toy.apply(*PATCHES, version=None, version_variable="TOY_VERSION").report()
    assert [outcome.status for outcome in report] == statuses.split()
    assert all(outcome.reason for outcome in report if outcome.status != "applied")


@pytest.mark.parametrize(
    ("name", "value", "warning"),
    [
        ("PATCHKIT_DISABLE", "moe.ruoter", "matches no patch (did you mean 'moe.router'?)"),
        ("PATCHKIT_HOST_VERSION", "toy=latest", "not of the form toy=1.2.3"),
        ("PATCHKIT_LOG_FORMAT", "xml", "PATCHKIT_LOG_FORMAT='xml'"),
        ("PATCHKIT_LOG_LEVEL", "loud", "PATCHKIT_LOG_LEVEL='loud'"),
    ],
)
def test_a_setting_that_does_nothing_warns_once(toy, monkeypatch, capsys, name, value, warning):
    monkeypatch.setenv(name, value)
    toy.apply(*PATCHES, version=None).apply()
    assert capsys.readouterr().err.count(warning) == 1


def test_a_pattern_meant_for_another_set_does_not_warn(toy, monkeypatch, capsys):
    monkeypatch.setenv("PATCHKIT_DISABLE", "moe.*")
    toy.load("toy.core", "")
    toy.apply(*PATCHES)
    toy.apply(patch("other", "toy.core:D", Add(1)), name="other")
    assert capsys.readouterr().err == ""


def test_the_digest_follows_the_plan_but_not_the_phase_or_the_process(toy, monkeypatch):
    script = """
        from patchkit import *
        engine = Engine(PatchSet(name="s", host="toy", patches=[
            Patch(id="a", target="json:A", change=Add({"x", "y", object()}), why="x"),
            Patch(id="b", target="json:dumps", change=Wrap(lambda f, *a, **k: f(*a, **k)), why="x",
                  phase="worker", guard=lambda context: context.facts["on"]),
        ]), host_version="1.0")
        before = engine.digest()
        engine.apply("worker", on=True)
        assert engine.digest() == before
        print(before)
        """
    digests = [
        toy.run(script, **variables).stdout
        for variables in ({"PYTHONHASHSEED": "1"}, {"PYTHONHASHSEED": "2"}, {"PATCHKIT_ONLY": "a"})
    ]
    assert digests[0] == digests[1] != digests[2]


def test_every_variable_that_the_source_reads_is_listed_for_forwarding():
    sources = Path(patchkit.__file__).parent.rglob("*.py")
    read = {name for path in sources for name in re.findall(r'"(PATCHKIT_\w+)"', path.read_text())}
    assert read == set(patchkit.ENVIRONMENT_VARIABLES)


def test_log_level_and_json_format(monkeypatch, capsys):
    log = get_logger("mine")
    log.debug("hidden")
    monkeypatch.setenv("PATCHKIT_LOG_LEVEL", "DEBUG")
    monkeypatch.setenv("PATCHKIT_LOG_FORMAT", "json")
    log.debug("shown", count=2)
    expected = {"event": "shown", "level": "debug", "logger": "mine", "count": 2}
    assert json.loads(capsys.readouterr().err).items() >= expected.items()


def test_a_log_line_keeps_its_released_form(monkeypatch, capsys):
    log = get_logger("mine")
    log.warning("100% of %s", count=2, level="mine")
    line = rf"WARNING \d\d-\d\d \d\d:\d\d:\d\d \[mine pid={os.getpid()}\] 100% of %s"
    assert re.fullmatch(rf"{line} count=2 level=mine\n", capsys.readouterr().err)

    log.error("raised", exc_info=KeyError("k"))
    assert capsys.readouterr().err.endswith("] raised\nKeyError: 'k'\n")

    monkeypatch.setenv("PATCHKIT_LOG_FORMAT", "json")
    log.error("raised", exc_info=KeyError("k"))
    entry = json.loads(capsys.readouterr().err)
    assert list(entry) == ["logger", "pid", "event", "exception", "level", "timestamp"]
    assert (entry["pid"], entry["exception"]) == (os.getpid(), "KeyError: 'k'")


def test_the_logger_is_structlogs_own(monkeypatch, capsys):
    monkeypatch.setenv("PATCHKIT_LOG_LEVEL", "critical")
    log = get_logger("mine").bind(rank=3)
    log.error("hidden")
    log.critical("%d left", 2)
    assert re.fullmatch(r"CRITICAL .*\] 2 left rank=3\n", capsys.readouterr().err)


def test_a_closed_stderr_does_not_stop_the_host(toy):
    script = """
        import sys, patchkit
        sys.stderr.close()
        patchkit.get_logger("mine").error("lost")
        print("went on")
        """
    assert toy.run(script).stdout == "went on\n"


def test_our_log_reaches_stderr_and_the_hosts_configuration_is_untouched(toy):
    result = toy.run(
        """
        import logging, sys, patchkit
        assert not {"structlog", "wrapt"} & set(sys.modules)
        log = patchkit.get_logger("ours")
        log.info("unconfigured")

        import structlog
        assert not structlog.is_configured() and not logging.root.handlers
        logging.disable()
        structlog.configure(
            processors=[lambda logger, name, event: "theirs: " + event["event"]],
            wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR),
        )
        theirs = structlog.get_config()
        log.info("configured", exc_info=False)
        assert structlog.get_config() == theirs
        structlog.get_logger().error("hello")
        """
    )
    assert result.stdout == "theirs: hello\n"
    assert [line.split()[-1] for line in result.stderr.splitlines()] == [
        "unconfigured",
        "configured",
    ]
