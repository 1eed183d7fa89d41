import sys

import pytest

from support.toy_releases import host_files, wheel_bytes, write_files

OLD = """
    TABLE = {"kept": 1, "dropped": 2}
    def old(a): ...
    def kept(a): ...
    class C:
        def method(self, a): ...
"""
NEW = """
    TABLE = {"kept": 1}
    def new(a): ...
    def kept(a): ...
    class C:
        def method(self, a, b=None): ...
    def use(c): return c.method(1, b=2)
"""
OK, BROKEN, UNKNOWN, OUT = "ok", "broken", "unknown", "out-of-range"


@pytest.fixture
def audit(gate):
    releases = [gate.release("1.0", mod=OLD), gate.release("2.0", mod=NEW)]

    def audit(source, *options, against=slice(None), **others):
        files = {f"plug/{name}.py": text for name, text in {"main": source, **others}.items()}
        root = write_files(gate.toy.root, {"plug/__init__.py": "", **files})
        arguments = ["--host", "toy", "--against", *releases[against], *(options or ["--json"])]
        return gate.run("audit", root / "plug", *arguments)

    return audit


def verdicts(run, kind="import"):
    found = {}
    for site in run.json["sites"]:
        if site["kind"] == kind:
            found.setdefault(site["target"], []).append(site["verdict"])
    return found


def test_each_import_is_a_site_in_each_release(audit, gate):
    run = audit("import os, toy.mod\nfrom toy.mod import kept, old")
    assert run.status == 1
    assert verdicts(run) == {
        "toy.mod": [OK, OK],
        "toy.mod:kept": [OK, OK],
        "toy.mod:old": [OK, BROKEN],
    }
    assert run.json["sites"][-1] == {
        "file": str(gate.toy.root / "plug/main.py"),
        "line": 2,
        "kind": "import",
        "target": "toy.mod:old",
        "version": "2.0",
        "verdict": BROKEN,
        "message": "toy 2.0 has no toy.mod:old",
    }


def test_a_read_through_a_module_is_an_import_too(audit):
    found = verdicts(audit("from toy import mod\ndef f(): return mod.old(mod.kept), mod.old"))
    assert found == {"toy:mod": [OK, OK], "toy.mod:old": [OK, BROKEN]}


@pytest.mark.parametrize(
    "source",
    [
        "import toy.mod\ntoy.mod.old = f",
        "import toy.mod as m\nm.old = f",
        "from toy import mod\nsetattr(mod, 'old', f)",
        "from toy import mod\nNAME = 'old'\ndef apply():\n  setattr(mod, NAME, f)",
        "def apply():\n  alias = mod\n  alias.old, x = f, 1\nfrom toy import mod",
        "import importlib\nimportlib.import_module('toy.mod').old = f",
        "import sys\nsys.modules['toy.mod'].old = f",
        "from toy import mod\nmod.__dict__['old'] = f",
        "from unittest import mock\nmock.patch('toy.mod.old', f).start()",
        "from unittest.mock import patch\nfrom toy import mod\npatch.object(mod, 'old', f)",
    ],
)
def test_each_way_of_patching_an_attribute(audit, source):
    assert verdicts(audit(source), "patch") == {"toy.mod:old": [OK, BROKEN]}


@pytest.mark.parametrize(
    "change", ["['dropped'] = 1", ".update({'dropped': 1})", ".update(dropped=1)"]
)
def test_mapping_entries(audit, change):
    found = verdicts(audit(f"from toy.mod import TABLE\nTABLE{change}"), "patch")
    assert found == {'toy.mod:TABLE["dropped"]': [OK, BROKEN]}


def test_a_patch_on_a_module_that_has_gone_keeps_its_address(audit):
    run = audit("import toy.moved.away\ntoy.moved.away.kept = f")
    assert verdicts(run, "patch") == {"toy.moved.away:kept": [BROKEN, BROKEN]}
    assert "there is a toy.mod:kept" in run.json["sites"][-1]["message"]


def test_a_module_put_in_sys_modules_can_be_imported(audit):
    run = audit("import sys\nsys.modules['toy.shim'] = sys\nfrom toy.shim import path")
    assert (run.status, verdicts(run, "patch")) == (0, {"toy.shim": [OK, OK]})


def test_a_name_that_hides_the_hosts_is_no_patch(audit):
    source = """
        from toy import mod
        def f(mod):
            mod.old = 1
        def g():
            mod = object()
            mod.old = [mod.gone for mod in ()]
    """
    assert list(verdicts(audit(source)).values()) == [[OK, OK]]
    assert not verdicts(audit(source), "patch")


def test_the_installed_function_must_fit(audit):
    run = audit("from toy.mod import C\nfrom .impl import f\nC.method = f", impl="def f(s, a): ...")
    assert verdicts(run, "patch") == {"toy.mod:C.method": [OK, BROKEN]}
    assert "does not take 'b'" in run.json["sites"][-1]["message"]


@pytest.mark.parametrize(
    ("source", "verdict"),
    [
        ("C.extra = 1", BROKEN),
        ("C.extra = 1\ndef f(self): return self.extra", UNKNOWN),
        ("C.extra = C.method", UNKNOWN),
        ("saved = C.extra\nC.extra = 1\ndef f(self): return self.extra", BROKEN),
    ],
)
def test_an_addition_that_looks_meant_is_no_alarm(audit, source, verdict):
    run = audit(f"from toy.mod import C\n{source}")
    assert verdicts(run, "patch") == {"toy.mod:C.extra": [verdict] * 2}


IMPORT = "from toy.mod import new"


@pytest.mark.parametrize(
    ("source", "on_old"),
    [
        (f"try:\n  {IMPORT}\nexcept ImportError:\n  new = None", OUT),
        (f"try:\n  {IMPORT}\nexcept (KeyError, Exception):\n  pass", OUT),
        (f"try:\n  {IMPORT}\nexcept KeyError:\n  pass", BROKEN),
        (f"try:\n  {IMPORT}\nexcept ImportError:\n  raise SystemExit", BROKEN),
        (f"try:\n  def f():\n    {IMPORT}\nexcept ImportError:\n  pass", BROKEN),
        (f"with contextlib.suppress(ImportError):\n  {IMPORT}", OUT),
        (f"if toy_at_least('2.0'):\n  {IMPORT}", OUT),
        (f"if not toy_version_is('1.0'):\n  {IMPORT}", OUT),
        (f"if toy_at_least('1.0'):\n  {IMPORT}", BROKEN),
        (f"if torch_at_least('1.0'):\n  {IMPORT}", BROKEN),
        (f"import torch\nif torch.__version__ >= '2':\n  {IMPORT}", BROKEN),
        (f"from . import envs\nif envs.TOY_PLUG_FAST:\n  {IMPORT}", BROKEN),
        (f"def f(version):\n  if version > 1:\n    {IMPORT}", UNKNOWN),
        (f"if is_in('>=2,<3'):\n  {IMPORT}", UNKNOWN),
        (f"if toy_is_roughly('2.0'):\n  {IMPORT}", UNKNOWN),
        (f"from .compat import HAS_NEW\nif HAS_NEW:\n  {IMPORT}", UNKNOWN),
        (f"from toy import mod\nif hasattr(mod, 'new'):\n  {IMPORT}", OUT),
        (f"try:\n  {IMPORT}\nexcept ModuleNotFoundError:\n  pass", BROKEN),
        (f"try:\n  {IMPORT}\nexcept ImportError:\n  sys.exit(1)", BROKEN),
        (f"try:\n  {IMPORT}\nexcept ImportError:\n  raise\nexcept Exception:\n  pass", BROKEN),
        (f"def f():\n  {IMPORT}\ntry:\n  f()\nexcept ImportError:\n  pass", OUT),
        (f"def f():\n  {IMPORT}\ntry:\n  later(f)\nexcept ImportError:\n  pass", BROKEN),
        (f"import toy\nif Version(toy.__version__) >= Version('2'):\n  {IMPORT}", OUT),
        (f"from toy import __version__ as v\nif not v.startswith('1.'):\n  {IMPORT}", OUT),
        (f"from .compat import IS_NEW\nif IS_NEW:\n  {IMPORT}", OUT),
        (f"from .compat import is_new\nif is_new():\n  {IMPORT}", OUT),
        (f"def f():\n  if toy_below('2'):\n    return\n  {IMPORT}", OUT),
        (f"def f(x):\n  if x:\n    raise ValueError\n  {IMPORT}", BROKEN),
        (f"def f():\n  {IMPORT}\nif toy_at_least('2'):\n  f()", OUT),
        (f"if anything():\n  {IMPORT}", BROKEN),
    ],
)
def test_guards(audit, source, on_old):
    compat = """
        from importlib.metadata import version
        RELEASE = parse(version("toy"))
        IS_NEW = RELEASE >= parse("2")
        def is_new():
            return IS_NEW
        try:
            from toy.mod import kept
            HAS_NEW = True
        except ImportError:
            HAS_NEW = False
    """
    assert verdicts(audit(source, compat=compat))["toy.mod:new"] == [on_old, OK]


def test_type_checking_imports_never_run(audit):
    assert audit("if typing.TYPE_CHECKING:\n  from toy.mod import gone").status == 0


def test_a_fallback_runs_only_where_the_first_try_fails(audit):
    source = """
        try:
            from toy.mod import old as f
        except ImportError:
            from toy.mod import gone as f
    """
    assert verdicts(audit(source)) == {"toy.mod:old": [OK, OUT], "toy.mod:gone": [OUT, BROKEN]}


def test_a_patch_follows_the_branch_that_bound_its_name(audit):
    source = """
        if toy_at_least("2"):
            from toy.mod import new as f
        else:
            from toy.mod import old as f
        f.__doc__ = ""
    """
    assert audit(source).status == 0


@pytest.mark.parametrize(("test", "on_old"), [("toy_at_least('2')", OUT), ("feature", BROKEN)])
def test_a_module_inherits_the_version_branch_that_imports_it(audit, test, on_old):
    run = audit(f"if {test}:\n  from . import modern", modern=IMPORT)
    assert verdicts(run) == {"toy.mod:new": [on_old, OK]}


@pytest.mark.parametrize(
    ("then", "on_old"),
    [("raise kept", BROKEN), ("print(kept)", OUT), ("try: g()\n  except: raise kept", OUT)],
)
def test_an_error_that_is_kept_and_raised_later_is_not_handled(audit, then, on_old):
    source = f"def f():\n  try: {IMPORT}\n  except Exception as error: kept = error\n  {then}"
    assert verdicts(audit(source)) == {"toy.mod:new": [on_old, OK]}


def test_a_file_that_cannot_be_parsed_is_named_and_the_rest_is_audited(audit):
    run = audit("import toy.mod", bad="def f(:")
    assert (run.status, list(verdicts(run))) == (2, ["toy.mod"])
    assert "plug/bad.py:1: syntax error" in run.err


def test_text_and_annotations_show_only_trouble(audit):
    source = "from toy.mod import kept, old"
    text = audit(source, "--format", "text").out
    assert text.startswith("toy 1.0: 2 ok\ntoy 2.0: 1 broken, 1 ok\n")
    assert (
        "toy.mod:old: broken on 2.0\n  1.0, toy/mod.py:3: def old(a)\n" in text
        and "plug/main.py:1: import" in text
    )
    assert "kept" not in text
    [line] = audit(source, "--format", "github").out.splitlines()
    assert line.startswith("::error file=")


def test_a_wheel_and_a_project_folder(gate, tmp_path):
    files = {"plug/main.py": "from toy.mod import old"}
    project = {"src/plug/main.py": files["plug/main.py"], ".venv/x.py": "import toy.gone"}
    write_files(tmp_path, {"plug.whl": wheel_bytes({**files, **host_files("1.0", {})})})
    for place in (tmp_path / "plug.whl", write_files(tmp_path / "project", project)):
        release = gate.release("2.0", mod=NEW)
        run = gate.run("audit", place, "--host", "toy", "--against", release, "--json")
        assert verdicts(run) == {"toy.mod:old": [BROKEN]}


HELPERS = """
    import importlib
    def _owner(path):
        return importlib.import_module(path)
    def _install(owner, name, value):
        setattr(owner, name, value)
    def swap(module, name=None):
        def decorate(value):
            _install(_owner(module), name or value.__name__, value)
            return value
        return decorate
    def put(path, value):
        module, _, name = path.rpartition(".")
        _install(_owner(module), name, value)
    def extend(owner):
        def decorate(cls):
            for name, member in vars(cls).items():
                setattr(owner, name, member)
        return decorate
    class Overlay:
        def __class_getitem__(cls, owner): ...
        @classmethod
        def install(cls):
            for name in vars(cls): setattr(cls.owner, name, getattr(cls, name))
    def show(owner, name, value): print(owner, name, value)
"""
STALE = "def method(self, a): ..."


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("@h.swap('toy.mod', 'old')\ndef f(a): ...", "old"),
        ("@h.swap('toy.mod')\ndef old(a): ...", "old"),
        (f"@h.swap(name='C.method', module='toy.mod')\n{STALE}", "C.method"),
        (f"{STALE}\nh._install(C, 'method', method)", "C.method"),
        ("def f(a): ...\nh.put('toy.mod.old', f)", "old"),
        (f"@h.extend(C)\nclass P:\n  {STALE}", "C.method"),
        (f"class P(h.Overlay[C]):\n  {STALE}", "C.method"),
    ],
)
def test_a_patch_that_a_helper_makes(audit, source, target):
    run = audit(f"from toy.mod import C\nfrom . import h\n{source}", h=HELPERS)
    assert verdicts(run, "patch") == {f"toy.mod:{target}": [OK, BROKEN]}
    assert run.json["unchecked"] == []


def test_what_no_site_stands_for_is_counted(audit):
    source = """\
        from toy import mod
        from . import h
        h.show("toy.mod", "old", 1)
        for name in NAMES:
            setattr(mod, name, None)
            h._install(mod, name, None)
    """
    run = audit(source, h=HELPERS)
    assert not verdicts(run, "patch")
    assert [each["line"] for each in run.json["unchecked"]] == [3, 5, 6]
    assert "Unchecked host names: 3" in audit(source, "--format", "text", h=HELPERS).out


def test_pyproject_names_the_host_the_yardstick_and_helpers(gate):
    gate.release("1.0", mod=OLD)
    table = '[tool.patchkit]\nhost = "toy"\nsince = "1.0"\npatch-helpers = ["lib:swap"]'
    source = "import lib, toy.never\n@lib.swap('toy.mod', 'old')\ndef f(a): ..."
    root = write_files(gate.folder, {"pyproject.toml": f"\ufeff{table}", "plug/main.py": source})
    command = "audit", root / "plug", "--against", gate.release("2.0", mod=NEW), "--json"
    assert [(s["kind"], s["verdict"]) for s in gate.run(*command).json["sites"]] == [
        ("patch", BROKEN)
    ]
    write_files(root, {"pyproject.toml": table.replace("patch-h", "patch_h")})
    run = gate.run(*command)
    assert run.status == 2 and "did you mean 'patch-helpers'" in run.err


def test_a_try_does_not_excuse_a_patch_that_raises_nothing(audit):
    source = "from toy import mod\ntry:\n  mod.old = f\nexcept Exception:\n  pass"
    assert verdicts(audit(source), "patch") == {"toy.mod:old": [OK, BROKEN]}


@pytest.mark.parametrize(
    ("use", "status"), [("old(1)", 1), ("if old: old(1)", 0), ("print(old)", 0)]
)
def test_the_none_that_a_failed_import_leaves(audit, use, status):
    run = audit(f"try:\n  from toy.mod import old\nexcept ImportError:\n  old = None\n{use}")
    assert run.status == status


def test_newer_syntax_names_the_python_to_use(audit):
    is_named = "Python 3.12 may read it" in audit("def f[T](x: T): ...").err
    assert is_named == (sys.version_info < (3, 12))
