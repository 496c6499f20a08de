"""The `lightning-zero` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version

from lightning_zero.checkpoint.errors import CheckpointError
from lightning_zero.cli import consolidate, estimate, inspect, verify
from lightning_zero.cli.exits import Exit, Refusal

_COMMANDS = {"consolidate": consolidate, "inspect": inspect, "verify": verify, "estimate": estimate}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lightning-zero", description="Convert and check checkpoints, and size a run. No GPU is needed."
    )
    parser.add_argument("--version", action="version", version=version("lightning-zero"))
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        _COMMANDS[arguments.command].run(arguments)
    except (Refusal, CheckpointError, OSError) as error:
        message = str(error).replace("pass weights_only=False", "pass --trust")
        print(f"lightning-zero {arguments.command}: {message}", file=sys.stderr)
        return Exit.of(error)
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    return Exit.DONE
