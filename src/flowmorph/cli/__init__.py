"""The command line. Each command parses its arguments, calls one library function, and sets the exit code."""

from __future__ import annotations

import argparse
import logging
import sys
from collections.abc import Sequence

import flowmorph
from flowmorph.cli import correction, jets
from flowmorph.errors import FlowmorphError


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a flowmorph command.

    Args:
        arguments: The command line without the program's name. The default is `sys.argv[1:]`.

    Returns:
        The exit code: 0 on success, 1 after an error, and 130 after an interrupt.

    Raises:
        SystemExit: After `--help` or `--version`, and with code 2 for invalid `arguments`.
    """
    options = _build_parser().parse_args(arguments)
    logger = logging.getLogger("flowmorph")
    handler = logging.StreamHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.WARNING if getattr(options, "quiet", False) else logging.INFO)
    try:
        options.run(options)
    except (FlowmorphError, OSError) as error:
        for line in str(error).splitlines():
            print(f"flowmorph: error: {line}", file=sys.stderr)
        return 1
    except MemoryError as error:
        print(f"flowmorph: error: out of memory. {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("flowmorph: interrupted", file=sys.stderr)
        return 130
    finally:
        logger.removeHandler(handler)
    return 0


def _run_demo(options: argparse.Namespace) -> None:
    from flowmorph.demo import run_demo

    report_path = run_demo(options.output, device=options.device, progress=not options.quiet)
    print(f"The report is {report_path}")


def _run_inspect(options: argparse.Namespace) -> None:
    print(flowmorph.inspect(options.model))


class _VersionAction(argparse.Action):
    """Print the version. Unlike argparse's action, this reads the package metadata only if the option is used."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(f"flowmorph {flowmorph.__version__}")
        parser.exit()


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="flowmorph", description=flowmorph.__doc__)
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="print the version")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    runtime_options = argparse.ArgumentParser(add_help=False)
    runtime_options.add_argument(
        "--device", choices=("auto", "cpu", "cuda"), default="auto", help="the device that runs the flow; default: auto"
    )
    runtime_options.add_argument("-q", "--quiet", action="store_true", help="hide progress messages")
    plot_options = argparse.ArgumentParser(add_help=False)
    plot_options.add_argument("--style", help="an experiment's plot style and name: ALICE, ATLAS, CMS, DUNE or LHCb")
    plot_options.add_argument("--label", help="the text beside the experiment's name, such as Preliminary")

    demo = commands.add_parser("demo", parents=[runtime_options], help="correct a toy simulation, and generate jets")
    demo.add_argument(
        "-o", "--output", metavar="DIR", default="flowmorph-demo", help="the output directory; default: %(default)s"
    )
    demo.set_defaults(run=_run_demo)

    correction.add_commands(commands, runtime_options, plot_options)
    jets.add_commands(commands, runtime_options, plot_options)

    inspect = commands.add_parser("inspect", help="describe a model file")
    inspect.add_argument("model", metavar="MODEL", help="a model file")
    inspect.set_defaults(run=_run_inspect)
    return parser
