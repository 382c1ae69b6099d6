"""The commands `flowmorph jets train`, `generate` and `score`."""

from __future__ import annotations

import argparse
import re
from pathlib import Path
from typing import Any

import flowmorph
from flowmorph.errors import ConfigError

# The keys of `train_jets(sizes=)`, with the type and the help text of each option.
_SIZE_OPTIONS = {
    "hidden": (int, "the width of the hidden layers"),
    "blocks": (int, "the number of blocks in a network"),
    "bins": (int, "the number of spline bins"),
    "couplings": (int, "the number of coupling layers, for a coupling flow"),
    "tail_bound": (float, "the half-width of the splines' interval, for a coupling flow"),
}


def add_commands(commands: Any, running: argparse.ArgumentParser, plotting: argparse.ArgumentParser) -> None:
    """Add the command `jets` and its subcommands.

    Args:
        commands: the subparsers of the top-level parser.
        running: the parent parser with `--device` and `--quiet`.
        plotting: the parent parser with `--style` and `--label`.
    """
    jets = commands.add_parser("jets", help="train, generate and score jets")
    subcommands = jets.add_subparsers(title="commands", metavar="COMMAND", required=True)
    reading = argparse.ArgumentParser(add_help=False)
    reading.add_argument("--collection", help="the constituents' branch prefix or association table in a ROOT file")
    reading.add_argument("--tree", help="default: Events, else the file's only tree")
    _add_train_arguments(subcommands.add_parser("train", parents=[running, reading], help="train a jet generator"))
    _add_generate_arguments(subcommands.add_parser("generate", parents=[running], help="write generated jets"))
    _add_score_arguments(
        subcommands.add_parser("score", parents=[running, reading, plotting], help="compare jets with a reference")
    )


def _add_train_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", metavar="[LABEL=]FILE", nargs="+", help="HDF5, ROOT or parquet, a glob of them, or a JetNet class"
    )
    parser.add_argument("-o", "--output", metavar="MODEL", required=True, help="the model file to write")
    parser.add_argument("--variant", metavar="V", help="sequential (default), vnf, cnf-m, cnf-mn, ccnf-m or ccnf-mn")
    parser.add_argument("--start-from", metavar="MODEL", help="initialise the weights from this model, such as ak8")
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument("--minutes", metavar="M", type=float, help="the wall-clock time of the fit; default: 30")
    budget.add_argument("--steps", metavar="N", type=int, help="the number of steps, which is reproducible on a CPU")
    parser.add_argument("--batch-scale", metavar="N", type=int, help="multiply the batch size by N, for a GPU")
    parser.add_argument("--particles", metavar="N", type=int, help="keep each jet's N leading particles; default: all")
    parser.add_argument("--rows", metavar="START:STOP", type=_parse_rows, help="the jets to use; default: all")
    parser.add_argument("--seed", metavar="S", type=int, help="default: 0")
    parser.add_argument("--note", help="text to store in the model, such as the origin of the jets")
    sizes = parser.add_argument_group("the flow's sizes")
    for name, (option_type, help_text) in _SIZE_OPTIONS.items():
        sizes.add_argument(f"--{name.replace('_', '-')}", metavar="N", type=option_type, help=help_text)
    parser.set_defaults(run=_run_train)


def _add_generate_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model file, or gluon, quark, top or ak8")
    parser.add_argument("-n", metavar="N", type=int, required=True, help="the number of jets")
    parser.add_argument("--seed", metavar="S", type=int, help="default: 0")
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help="ending in .hdf5, .h5 or .root")
    parser.add_argument("--start", metavar="K", type=int, help="begin at jet K of the seed, to split a job")
    parser.add_argument("--threads", metavar="N", type=int, help="default: all cores")
    parser.add_argument("--label", help="the class, for a model with several")
    conditions = parser.add_argument_group("conditions", "Each applies to all jets, and is sampled if it is omitted.")
    conditions.add_argument("--pt", type=float, help="the jet pT")
    conditions.add_argument("--eta", type=float, help="the eta of the jet axis")
    conditions.add_argument("--mass", type=float, help="the mass of the whole jet, in the unit of its pT")
    conditions.add_argument(
        "--relative-constituent-mass", metavar="M", type=float, help="the mass of the constituents' sum / the jet pT"
    )
    conditions.add_argument("--multiplicity", metavar="N", type=int, help="the number of constituents")
    parser.set_defaults(run=_run_generate)


def _add_score_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="the generated jets")
    parser.add_argument("--reference", metavar="FILE", required=True, help="a file, or a JetNet class")
    parser.add_argument("-o", "--output", metavar="DIR", help="write a report with figures, and metrics.json, here")
    parser.add_argument("--most", metavar="N", type=int, help="use the last N jets of each file; default: 50000")
    parser.add_argument("--metrics", metavar="NAME", nargs="+", help="such as w1m fpnd; default: all")
    parser.add_argument("--w1-batch", metavar="N", type=int, help="jets per W1 batch; default: 10000 (jetnet: 50000)")
    parser.add_argument("--pt-edges", metavar="PT", type=float, nargs="+", help="of the pT ranges; default: tertiles")
    parser.add_argument("--jetnet", metavar="CLASS", help="add the FPND against JetNet's class g, q or t")
    parser.add_argument("--seed", metavar="S", type=int, help="default: 42")
    parser.set_defaults(run=_run_score)


def _run_train(options: argparse.Namespace) -> None:
    training = _select_options(options, "variant", "start_from", "minutes", "steps", "batch_scale", "seed", "note")
    reading = _select_options(options, "particles", "rows", "collection", "tree")
    sizes = _select_options(options, *_SIZE_OPTIONS)
    sources = _parse_sources(options.files)
    flowmorph.train_jets(sources, options.output, sizes=sizes, device=options.device, **training, **reading)
    print(f"Wrote {options.output}")


def _run_generate(options: argparse.Namespace) -> None:
    generator = flowmorph.JetGenerator.from_file(options.model, device=options.device, threads=options.threads)
    sequence = _select_options(options, "seed", "start")
    conditions = _select_options(options, "label", "pt", "eta", "mass", "relative_constituent_mass", "multiplicity")
    generator.write(options.output, options.n, progress=not options.quiet, **sequence, **conditions)
    print(f"Wrote {options.output}")


def _run_score(options: argparse.Namespace) -> None:
    settings = _select_options(options, "metrics", "jetnet", "most", "w1_batch", "pt_edges", "seed")
    settings |= _select_options(options, "collection", "tree", "style", "label", "device")
    print(flowmorph.score_jets(options.file, options.reference, options.output, **settings))
    if options.output is not None:
        print(f"The report is {Path(options.output, 'index.html')}")


def _select_options(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Return those of the options `names` that are set, so that the others keep the library's defaults."""
    return {name: getattr(options, name) for name in names if getattr(options, name) is not None}


def _parse_sources(arguments: list[str]) -> str | dict[str, str]:
    """Return the only FILE, or {label: source} for arguments of the form LABEL=FILE."""
    sources = {}
    for argument in arguments:
        match = re.fullmatch(r"([\w+-]+)=(.+)", argument)
        if match and not Path(argument).exists():
            sources[match[1]] = match[2]
    if len(arguments) == 1 and not sources:
        return arguments[0]
    if len(sources) < len(arguments):
        raise ConfigError("give one FILE, or LABEL=FILE once for each class. Quote a glob to pass several files.")
    return sources


def _parse_rows(text: str) -> slice:
    try:
        start, stop = (int(bound) if bound else None for bound in text.split(":"))
    except ValueError:
        raise argparse.ArgumentTypeError(f"write START:STOP, such as :120000, not {text!r}") from None
    return slice(start, stop)
