"""Dividing a command line between the launcher and the script, by Fabric's conventions or by torchrun's."""

import dataclasses
import re
from collections.abc import Mapping, Sequence

from treadle_common import command, flags
from treadle_launcher import consolidate
from treadle_launcher.options import FABRIC_FLAGS, SHARED_FLAGS, TORCHRUN_FLAGS, Options, spell
from treadle_launcher.outcome import PROGRAM

_USAGE = f"{PROGRAM} [flags] SCRIPT [script arguments]\n       {consolidate.USAGE}"
_LATE_FLAGS = {spelling: name for name in FABRIC_FLAGS for spelling in (f"--{name}", spell(name))}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(Options):
    __doc__ = Options.__doc__

    dry_run: bool = flags.flag("Print each rank's device, cores and variables, and start nothing.", default=False)


def parse(argv: Sequence[str], environment: Mapping[str, str]) -> tuple[Flags, list[str]]:
    """Returns the launcher's flags, and the script with its arguments."""
    argv, typed = _in_full(argv)
    # Kubeflow sets these for whatever it starts, so they do not count on a line that is plainly Fabric's.
    if typed & set(TORCHRUN_FLAGS) or not typed & (set(FABRIC_FLAGS) - set(SHARED_FLAGS)):
        preset = {name: environment.get(f"PET_{name.upper()}") for name in (*TORCHRUN_FLAGS, *SHARED_FLAGS)}
        argv = [f"{spell(name)}={value}" for name, value in preset.items() if value] + argv
    options, rest = command.parse_with_arguments(Flags, argv, _USAGE, stop_at_positional=True)
    if argv[-len(rest) - 1 :] == ["--", *rest]:
        return options, rest
    if options.is_torchrun:
        return options, rest[:1] + rest[2:] if rest[1:2] == ["--"] else rest
    script_command, ours, names = rest[:1], [], []
    arguments = iter(rest[1:])
    for argument in arguments:
        spelling, equals, _ = argument.partition("=")
        if argument == "--":
            script_command += arguments
        elif spelling in _LATE_FLAGS:
            names.append(_LATE_FLAGS[spelling])
            ours.append(argument)
            if not equals and (value := next(arguments, None)) is not None:
                ours.append(value)
        else:
            script_command.append(argument)
    if ours:
        late, _ = flags.parse(Options, ours)
        options = dataclasses.replace(options, **{name: getattr(late, name) for name in names})
    return options, script_command


def _in_full(argv: Sequence[str]) -> tuple[list[str], set[str]]:
    """Spells out torchrun's abbreviations, such as `--nnode` and `-t3`. Also returns the flags before the script."""
    takes_value = {field.name: field.type is not bool for field in dataclasses.fields(Flags)}
    takes_value |= {"flagfile": True, "r": True, "t": True}
    full, typed, index = list(argv), set(), 0
    while index < len(full) and re.match("--?[^-]", full[index]):
        full[index] = re.sub(r"^(-[rt])(?=\d)", r"\1=", full[index])
        spelling, equals, value = full[index].partition("=")
        name = spelling.lstrip("-").replace("-", "_")
        meant = [each for each in (*TORCHRUN_FLAGS, *SHARED_FLAGS) if each.startswith(name)]
        if spelling.startswith("--") and name not in takes_value and len(meant) == 1:
            name = meant[0]
            full[index] = spell(name) + equals + value
        typed.add(name)
        index += 2 if takes_value.get(name) and not equals else 1
    return full, typed
