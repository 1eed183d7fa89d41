import json
import sys

import pytest

from patchkit._cli import main
from support.toy_releases import write_files

SET = ["--set", "declared:PATCHES"]


def lines(text):
    return [" ".join(line.split()) for line in text.splitlines()]


@pytest.fixture(autouse=True)
def _declared(toy):
    toy.write("toy.core", "raise SystemExit('the host was imported')")
    toy.write("plug.code", "import not_installed_anywhere")
    toy.write(
        "declared",
        """
        from patchkit import *
        print("noise on import")
        def make(id, **fields):
            change = Wrap(Ref("plug.code:hook"))
            return Patch(id=id, target="toy.core:f", change=change, why="It helps.", **fields)
        PATCHES = PatchSet(name="demo", host="toy", patches=[
            make("plain", remove_when="Upstream has it."),
            make("old", versions="<1"),
            make("factual", guard=lambda context: context.facts.get("tp") == 2, phase="worker"),
            make("needy", requires="factual", phase="worker"),
            make("guarded", guard=lambda context: Skip("no such device")),
            make("raising", guard=lambda context: 1 / 0),
            make("off"),
        ])
        """,
    )


def test_list_gives_the_plan_without_importing_host_or_replacements(capsys, monkeypatch):
    monkeypatch.setenv("PATCHKIT_DISABLE", "off")
    assert main(["list", *SET, "--json", "--host-version", "1.2"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert document["schema"] == 1
    assert {row["id"]: row["status"] for row in document["patches"]} == {
        "plain": "planned",
        "old": "skipped",
        "factual": "conditional",
        "needy": "conditional",
        "guarded": "skipped",
        "raising": "skipped",
        "off": "disabled",
    }
    assert document["patches"][1] == {
        "id": "old",
        "set": "demo",
        "target": "toy.core:f",
        "versions": "<1",
        "phase": "global",
        "status": "skipped",
        "reason": "wants toy<1, found 1.2",
    }
    assert not {"toy", "plug"} & set(sys.modules)


def test_list_is_a_table_where_the_host_is_not_installed(capsys):
    assert main(["list", *SET]) == 0
    output = capsys.readouterr()
    assert "plain global any planned It helps." in lines(output.out)
    assert "toy is not installed" in output.err


def test_the_table_folds_skipped_patches_by_reason_unless_asked(toy, capsys):
    toy.write(
        "many",
        """
        from declared import *
        same = [make(f"gpu.{n}", guard=lambda context: Skip("no GPU")) for n in range(3)]
        PATCHES = PatchSet(name="many", host="toy", patches=[make("old", versions="<1"), *same])
        """,
    )
    command = ["list", "--set", "many:PATCHES", "--host-version", "1.2"]
    assert main(command) == 0
    assert lines(capsys.readouterr().out) == [
        "Set many on toy 1.2: 4 skipped",
        "",
        "SKIPPED WHY",
        "3 patches no GPU",
        "old wants toy<1, found 1.2",
        "",
        "--all gives each skipped patch a row.",
    ]
    assert main([*command, "--all"]) == 0
    assert lines(capsys.readouterr().out)[3:] == [
        "old global <1 skipped wants toy<1, found 1.2",
        *(f"gpu.{n} global any skipped no GPU" for n in range(3)),
    ]


def test_a_large_set_is_listed_by_prefix_and_fits_the_terminal(toy, capsys, monkeypatch):
    toy.write(
        "many",
        """
        from declared import *
        long = dict(guard=lambda context: Skip("no such device " * 12))
        PATCHES = PatchSet(name="many", host="toy", patches=[
            *(make(f"{prefix}.number-{n}") for n in range(20) for prefix in ("moe", "core")),
            *(make(f"gpu.{'x' * 40}{n}", **long) for n in range(3)),
        ])
        """,
    )
    monkeypatch.setenv("COLUMNS", "80")
    command = ["list", "--set", "many:PATCHES", "--host-version", "1.2"]

    def listed(*more):
        assert main([*command, *more]) == 0
        text = capsys.readouterr().out
        assert max(map(len, text.splitlines())) <= 80
        return lines(text)

    assert {"core.* 20 planned", "moe.* 20 planned"} <= set(listed()) and len(listed()) < 15
    ids = [line.split()[0] for line in listed("--all") if ".number" in line]
    assert ids == [f"{prefix}.number-{n}" for prefix in ("moe", "core") for n in range(20)]
    assert listed("moe.number-1*", "GPU.*")[0] == "Set many on toy 1.2: 11 planned, 3 skipped"
    assert main([*command, "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["patches"]) == 43


def test_a_set_is_found_by_its_name_beside_one_that_does_not_load(toy, capsys):
    points = "[patchkit.sets]\nany-label = declared:PATCHES\nbroken = absent:PATCHES"
    info = {
        "x-1.dist-info/METADATA": "Name: x\nVersion: 1",
        "x-1.dist-info/entry_points.txt": points,
    }
    write_files(toy.root, info)
    assert main(["list", "--set", "demo", *SET, "--json"]) == 0
    assert [row["set"] for row in json.loads(capsys.readouterr().out)["patches"]] == ["demo"] * 7
    assert main(["list", "--set", "dem"]) == 2
    error = capsys.readouterr().err
    assert "did you mean 'demo'" in error and "cannot load the set absent:PATCHES" in error


def test_explain_tells_everything_including_the_pickling_limit(capsys):
    assert main(["explain", "PLAIN", *SET]) == 0
    text = capsys.readouterr().out
    for part in ("Wrap(plug.code:hook)", "Upstream has it.", "pickle", "PATCHKIT_DISABLE=plain"):
        assert part in text
    assert main(["explain", "factual", *SET, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["patches"][0]["required_by"] == ["needy"]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["explain", "plian", *SET], "did you mean 'plain'"),
        (["list", "--set", "declared"], "MODULE:NAME"),
        (["list", "--set", f"{__file__}:PATCHES"], "like my.patches:PATCHES"),
        (["check", "--against", "0.20.2"], "did you mean vllm==0.20.2?"),
        ([], "show what would happen here"),
        (["list", "--set", "absent:PATCHES"], "No module named 'absent'"),
        (["list", "--set", "declared:make"], "not a PatchSet"),
        (["list", *SET, "--host-version", "banana"], "--host-version takes a version"),
    ],
)
def test_wrong_usage_exits_with_2_and_names_the_cause(capsys, arguments, complaint):
    assert main(arguments) == 2
    output = capsys.readouterr()
    assert complaint in output.err and not output.out
