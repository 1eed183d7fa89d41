"""The subcommands, options and arguments of a command, read from its parser."""

import argparse
from contextlib import suppress
from unittest import mock

from support.released import NEEDS


def flags(program, main):
    found = {}
    for name in _subcommands(_parser(main, "--help")):
        command = _subcommands(_parser(main, name))[name]
        positionals = [action for action in command._actions if not action.option_strings]
        spellings = {action: action.option_strings for action in command._actions}
        spellings |= {action: [f"argument {i}"] for i, action in enumerate(positionals)}
        found[f"{program} {name}"] = [f"{NEEDS}{s[0]}" for a, s in spellings.items() if a.required]
        for action, names in spellings.items():
            found |= {f"{program} {name} {spelling}": _facts(action) for spelling in names}
    return found


def _parser(main, argument):
    stop = mock.patch.object(
        argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit
    )
    with stop as parse, suppress(SystemExit):
        main([argument])
    return parse.call_args.args[0]


def _subcommands(parser):
    (action,) = [a for a in parser._actions if isinstance(a, argparse._SubParsersAction)]
    return action.choices


def _facts(action):
    counts = {None: [1], "?": [0, 1], "*": [0, 1, "many"], "+": [1, "many"]}
    facts = [f"takes {count} values" for count in counts.get(action.nargs, [action.nargs])]
    facts += [f"takes {choice}" for choice in action.choices or ()]
    if isinstance(action, argparse._AppendAction):
        facts.append("may be repeated")
    if action.default and action.default is not argparse.SUPPRESS:
        facts.append(f"defaults to {action.default!r}")
    return facts
