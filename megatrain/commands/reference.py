"""Prints docs/flags.md: `python -m megatrain.commands.reference`."""

from megatrain.commands.flags import description, placeholder
from megatrain.commands.registry import COMMANDS, TRAINING
from megatrain.config.options import Option, flag_of, options_of

_INTRODUCTION = """\
# Flags

`make docs` writes this page from the settings' classes.

`-` and `_` are interchangeable in a flag, and abbreviations are refused. A flag that takes no value has a `--no-` form.
Each flag of `pretrain` is also a key of the `--config` run file and a keyword in Python."""


def reference_page() -> str:
    parts = [_INTRODUCTION]
    for name, command in COMMANDS.items():
        parts += [f"## `megatrain {name}`", command.summary]
        sections = command.sections
        if name != "pretrain" and set(TRAINING) <= set(sections):
            parts.append("It takes the same flags as `pretrain`.")
            sections = tuple(section for section in sections if section not in TRAINING)
        for section in sections:
            shown = (option for option in options_of(section).values() if not option.is_hidden)
            rows = ["| Flag | Meaning |", "| --- | --- |", *map(_row, shown)]
            parts += [f"### {section.__doc__}", "\n".join(rows)]
    return "\n\n".join(parts) + "\n"


def _row(option: Option) -> str:
    value = "NAME" if option.choices else placeholder(option)
    if option.many and not option.choices:
        value += " ..."
    notes = [f"One of {', '.join(f'`{choice}`' for choice in option.choices)}."] if option.choices else []
    notes += [f"Also `{flag_of(alias)}`." for alias in option.aliases]
    usage = value if option.positional else f"{option.flag} {value}".strip()
    return f"| `{usage}` | {' '.join([description(option), *notes])} |"


if __name__ == "__main__":
    print(reference_page(), end="")
