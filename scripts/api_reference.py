"""Generate docs/api.md from the source, which is read and not imported."""

from __future__ import annotations

import argparse
import difflib
import sys
from collections.abc import Iterator
from pathlib import Path

import griffe

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "api.md"
MODULES = {
    "patchkit": "[Writing a patch](writing-a-patch.md) and [Lifecycle](lifecycle.md)",
    "patchkit.testing": "[Testing patches](testing.md)",
    "vllm_fl": "[Running vLLM](running.md)",
    "vllm_fl.device": "[Adding a device](adding-a-device.md)",
    "vllm_fl.ops": "[Adding an operator](adding-an-operator.md)",
    "vllm_fl.weight_transfer": "[Weight transfer](weight-transfer.md)",
}
HEAD = """# API reference

Generated from the source by `python scripts/api_reference.py`. The [glossary](glossary.md) explains
the terms."""

Definition = griffe.Object | griffe.Alias


def reference() -> str:
    loader = griffe.GriffeLoader(
        search_paths=[ROOT], extensions=griffe.load_extensions(), allow_inspection=False
    )
    for package in {name.partition(".")[0] for name in MODULES}:
        loader.load(package)
    parts = [HEAD]
    for name, guide in MODULES.items():
        module = loader.modules_collection[name]
        parts += [f"## {name}", f"Introduced in {guide}."]
        for exported in sorted(map(str, module.exports), key=str.lower):
            parts += [f"### {exported}", *_entry(module[exported])]
    return "\n\n".join(filter(None, parts)) + "\n"


def _entry(definition: Definition) -> Iterator[str]:
    yield f"```python\n{_declaration(definition)}\n```"
    yield "\n\n".join(_paragraphs(definition))
    # What a kind of change defines beyond its fields is for the engine to call.
    if definition.is_class and not any(base.name == "Change" for base in definition.mro()):
        members = [m for name, m in definition.all_members.items() if not name.startswith("_")]
        yield "\n".join(filter(None, (_member(member, definition) for member in members)))


def _declaration(definition: Definition) -> str:
    if definition.is_attribute:
        return definition.name
    if definition.is_class and "__init__" not in definition.all_members:
        return f"class {definition.name}({', '.join(map(str, definition.bases))})"
    parameters = list(_parameters(definition))
    tail = f" -> {definition.returns}" if definition.is_function else ""
    line = f"{definition.name}({', '.join(parameters)}){tail}"
    if len(line) > 100:
        return "\n    ".join([f"{definition.name}(", *(f"{p}," for p in parameters)]) + f"\n){tail}"
    return line


def _parameters(definition: Definition) -> Iterator[str]:
    kinds, before = griffe.ParameterKind, None
    for parameter in definition.parameters:
        if parameter.name == "self":
            continue
        kind = parameter.kind
        if before is kinds.positional_only and kind is not before:
            yield "/"
        if kind is kinds.keyword_only and before not in (kind, kinds.var_positional):
            yield "*"
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(kind, "")
        default = "" if stars or parameter.default is None else f" = {parameter.default}"
        yield f"{stars}{parameter.name}: {parameter.annotation}{default}"
        before = kind


def _member(member: Definition, owner: Definition) -> str | None:
    text = " ".join(_paragraphs(member))
    if member.is_function:
        head = " ".join(_declaration(member).split()).replace("( ", "(").replace(", )", ")")
    elif any("Enum" in str(base) for base in owner.bases):
        head = f"{member.name} = {member.value}"
    elif text:
        head = member.name
    else:
        return None
    return f"- `{head}`: {text}" if text else f"- `{head}`"


def _paragraphs(definition: Definition) -> list[str]:
    text = definition.docstring.value.replace("``", "`") if definition.docstring else ""
    return [" ".join(paragraph.split()) for paragraph in text.split("\n\n") if paragraph]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only verify that the page is current")
    check, wanted = parser.parse_args().check, reference()
    if not check:
        PAGE.write_text(wanted, "utf-8")
    found = PAGE.read_text("utf-8")
    if found == wanted:
        return 0
    sys.stdout.writelines(difflib.unified_diff(found.splitlines(True), wanted.splitlines(True)))
    print(f"{PAGE} is out of date; run python scripts/api_reference.py", file=sys.stderr)
    return 1


if __name__ == "__main__":
    raise SystemExit(main())
