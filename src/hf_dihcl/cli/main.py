"""The entry point of the `hf-dihcl` command."""

import argparse
import importlib
import sys
from typing import NoReturn

# Each command is a module of this package with `SUMMARY`, `add_arguments(parser)` and `run_command(args)`. One that
# sets `PARSES_OWN_FLAGS` also accepts flags that it did not add, and reads them from `args.argv`.
COMMANDS = {
    "train": "Train a model on a file, a directory of images or a Hub dataset.",
    "compare": "Measure whether DIHCLTrainer pays on your data.",
    "report": "Write a page about a run.",
    "clean": "Write your data again without its wrong labels.",
    "export": "Write a run's scores as a table.",
}
EXTRA_BY_MODULE = {
    **dict.fromkeys(["duckdb", "openpyxl", "PIL", "python_calamine"], "data"),
    **dict.fromkeys(["jinja2", "matplotlib"], "report"),
    **dict.fromkeys(["evaluate", "scipy", "timm", "torchvision"], "train"),
}


class OneLineParser(argparse.ArgumentParser):
    """Reports invalid arguments without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")


def format_error(error: BaseException, command: str) -> str:
    """Return `error` on one line. A missing module is named with the command that installs all that `command` needs."""
    for each in (error, error.__cause__):
        if isinstance(each, ModuleNotFoundError) and (name := (each.name or "").partition(".")[0]) in EXTRA_BY_MODULE:
            extra = "train" if command in ("train", "compare") else EXTRA_BY_MODULE[name]
            return f"{name} is not installed. Run: pip install 'hf-dihcl[{extra}]'"
    return " ".join(line.strip() for line in str(error).splitlines() if line.strip())


def run_subcommand(name: str, argv: list[str]) -> None:
    """Import the module of the command `name`, and run it."""
    command = importlib.import_module(f"hf_dihcl.cli.{name}")
    parser = OneLineParser(prog=f"hf-dihcl {name}", description=command.SUMMARY, allow_abbrev=False)
    command.add_arguments(parser)
    if getattr(command, "PARSES_OWN_FLAGS", False):
        command.run_command(parser.parse_known_args(argv, argparse.Namespace(argv=argv))[0])
    else:
        command.run_command(parser.parse_args(argv))


def main(argv: list[str] | None = None) -> None:
    """Run a subcommand.

    Args:
        argv: The command-line arguments, or None for `sys.argv`.

    Raises:
        SystemExit: With status 2 for invalid arguments, 1 if the subcommand fails, and 130 if it is interrupted.
    """
    argv = sys.argv[1:] if argv is None else argv
    parser = OneLineParser(prog="hf-dihcl")
    subparsers = parser.add_subparsers(required=True, dest="command", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparsers.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1]).command
    try:
        run_subcommand(command, argv[1:])
    except (ImportError, OSError, ValueError) as error:
        parser.exit(1, f"hf-dihcl: {format_error(error, command)}\n")
    except KeyboardInterrupt:
        parser.exit(130, "hf-dihcl: interrupted.\n")
