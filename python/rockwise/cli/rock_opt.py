"""`rock-opt`: reads MLIR, runs the passes that its flags name in their order, and prints the result."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Sequence

from rockwise import __version__
from rockwise.abi.build import STAGES
from rockwise.cli.failures import FAILURE, SUCCESS, reported, supervised
from rockwise.cli.files import read_source, write_output

_PROGRAM = "rock-opt"
_SWITCHES = {
    "--split-input-file": "treat each part between '// -----' lines as an input of its own",
    "--verify-diagnostics": "succeed only if the errors are those that the expected-error comments name",
    "--mlir-print-ir-after-all": "print the IR after each pass, to standard error",
    "--mlir-print-debuginfo": "print source locations",
    "--mlir-print-op-generic": "print every op in the generic form",
    "--mlir-timing": "print the time of each pass, to standard error",
}
_OPTIONS = {*_SWITCHES, "--arch", "--help", "--lower-to", "--pass-pipeline", "--version"}


class _Parser(argparse.ArgumentParser):
    def format_help(self) -> str:
        from rockwise.cli.pass_flags import describe_passes

        upstream = 'Every pass of upstream MLIR has a flag too: --cse, --canonicalize="max-iterations=2".'
        return f"{super().format_help()}\npasses:\n{describe_passes()}\n\n{upstream}\n"


class _Request(argparse.Action):
    """Keeps the flags that run passes in one list, in the order given."""

    def __call__(self, parser: object, namespace: argparse.Namespace, value: object, flag: str | None = None) -> None:
        namespace.requests = [*namespace.requests, (flag, value)]


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog=_PROGRAM,
        usage="%(prog)s [input] [--PASS[=OPTIONS] ...] [options]",
        description="Reads MLIR, runs passes in the order of their flags, and prints the result.",
        allow_abbrev=False,
    )
    parser.set_defaults(requests=[])
    parser.add_argument("input", nargs="?", default="-", help="the file to read (default: standard input)")
    parser.add_argument("-o", dest="output", default="-", metavar="FILE", help="write here, not to standard output")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    parser.add_argument("--arch", help="the arch of IR that records none")
    parser.add_argument(
        "--lower-to",
        action=_Request,
        choices=(*STAGES, "asm"),
        metavar="STAGE",
        help=f"run the standard pipeline down to one of: {' '.join(STAGES)} asm",
    )
    parser.add_argument("--pass-pipeline", action=_Request, metavar="TEXT", help="run 'builtin.module(pass,...)'")
    parser.add_argument("--pass", action=_Request, help=argparse.SUPPRESS)
    for switch, meaning in _SWITCHES.items():
        parser.add_argument(switch, action="store_true", help=meaning)
    return parser


def _for_argparse(argument: str) -> str:
    """As in `mlir-opt`, one dash is as good as two, and any flag that is no option names a pass."""
    flag = re.fullmatch(r"--?(([A-Za-z][^=]+)(=.*)?)", argument, re.DOTALL)
    if flag is None:
        return argument
    return f"--{flag[1]}" if f"--{flag[2]}" in _OPTIONS else f"--pass={flag[1]}"


def _optimize(arguments: Sequence[str]) -> int:
    options = _parser().parse_args([_for_argparse(argument) for argument in arguments])
    from rockwise.cli.optimizer import Optimizer  # It loads MLIR, which has to wait for `supervised`.

    optimizer = Optimizer(options)
    output, succeeded = optimizer.run(read_source(options.input), "<stdin>" if options.input == "-" else options.input)
    if succeeded or options.output == "-":  # A build tool must not find a fresh file after a failure.
        write_output(options.output, output)
    return SUCCESS if succeeded else FAILURE


def run(arguments: Sequence[str]) -> int:
    """Runs the command in this process, and gives its exit status."""
    return reported(_PROGRAM, lambda: _optimize(arguments))


def main() -> int:
    return supervised(_PROGRAM, lambda: run(sys.argv[1:]))


if __name__ == "__main__":
    sys.exit(main())
