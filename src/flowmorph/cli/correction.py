"""The commands that train, apply, validate and export a correction."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import flowmorph


def add_commands(
    commands: Any, runtime_options: argparse.ArgumentParser, plot_options: argparse.ArgumentParser
) -> None:
    """Add the correction's subcommands.

    Args:
        commands: The result of the main parser's `add_subparsers`.
        runtime_options: The parent parser with `--device` and `--quiet`.
        plot_options: The parent parser with `--style` and `--label`.
    """
    _configure_train(commands.add_parser("train", parents=[runtime_options], help="train a correction"))
    _configure_apply(commands.add_parser("apply", parents=[runtime_options], help="write corrected copies of ntuples"))
    _configure_validate(
        commands.add_parser(
            "validate", parents=[runtime_options, plot_options], help="run closure tests, and write a report"
        )
    )
    _configure_export(commands.add_parser("export", help="export a correction as a C++ header"))


def _configure_train(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML file")
    parser.add_argument("-o", "--output", metavar="MODEL", type=Path, required=True, help="the model file to write")
    _add_cluster_options(parser)
    parser.set_defaults(run=_run_train)


def _run_train(options: argparse.Namespace) -> None:
    from flowmorph.modelfile.file import check_replaceable

    config = flowmorph.Config.from_file(options.config)
    check_replaceable(options.output)
    model = flowmorph.train(
        config, device=options.device, workers=options.workers, scheduler=options.scheduler, progress=not options.quiet
    )
    model.save(options.output)
    print(f"Wrote {options.output}")


def _configure_apply(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model file; {key} is replaced with a dataset's metadata")
    parser.add_argument("files", metavar="FILE", nargs="+", help="a path, glob, URL or coffea fileset (.json)")
    parser.add_argument("-o", "--output", metavar="DIR", required=True, help="the output directory or URL")
    parser.add_argument(
        "--friend", action="store_true", help="write friend trees, with only the new branches and event identifiers"
    )
    parser.add_argument(
        "--model",
        dest="additional_models",
        metavar="MODEL",
        action="append",
        default=[],
        help="another model to apply in the same pass; may be repeated",
    )
    parser.add_argument(
        "--tree",
        action="append",
        help="a name or a pattern such as 'DF_*/tracks'; may be repeated. "
        "Default: the training's tree, else Events, else the file's only tree",
    )
    sample_type = parser.add_mutually_exclusive_group()
    sample_type.add_argument(
        "--data", dest="is_data", action="store_const", const=True, help="the inputs are real data: copy them to _corr"
    )
    sample_type.add_argument(
        "--simulation", dest="is_data", action="store_const", const=False, help="the inputs are MC: correct them all"
    )
    parser.add_argument(
        "--collection", action="append", help="correct this collection instead of the training's; may be repeated"
    )
    parser.add_argument(
        "--name-map",
        metavar="MODEL_NAME=NAME",
        type=_parse_name_mapping,
        action="append",
        default=[],
        help="read one of the model's inputs from another branch or an expression; may be repeated",
    )
    _add_selection_option(parser)
    parser.add_argument(
        "--variations", action="store_true", help="also write the systematic variations _corrDown and _corrUp"
    )
    _add_strengths_option(parser)
    parser.add_argument("--replicas", action="store_true", help="also write the bootstrap replicas _corrReplica<i>")
    _add_cluster_options(parser)
    parser.set_defaults(run=_run_apply)


def _run_apply(options: argparse.Namespace) -> None:
    try:
        manifest = flowmorph.apply(
            [options.model, *options.additional_models],
            options.files,
            options.output,
            friend=options.friend,
            tree=options.tree,
            is_data=options.is_data,
            collection=options.collection,
            name_map=dict(options.name_map),
            apply_to=options.apply_to,
            variations=options.strengths or options.variations,
            replicas=options.replicas,
            device=options.device,
            workers=options.workers,
            scheduler=options.scheduler,
            progress=not options.quiet,
        )
    except flowmorph.FilesFailed as error:
        print(error.manifest)
        raise
    print(manifest)


def _configure_validate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model file")
    parser.add_argument(
        "config",
        metavar="CONFIG",
        help="the training config, a config with other files, or one without data for a transfer check",
    )
    parser.add_argument("-o", "--output", metavar="DIR", required=True, help="the output directory")
    parser.set_defaults(run=_run_validate)


def _run_validate(options: argparse.Namespace) -> None:
    report = flowmorph.validate(
        options.model, options.config, options.output, device=options.device, style=options.style, label=options.label
    )
    print(f"{report.verdict}\nThe report is {Path(options.output, 'index.html')}")


def _configure_export(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model file")
    parser.add_argument(
        "-o", "--output", metavar="HEADER", type=Path, required=True, help="the header to write, such as photons.hpp"
    )
    parser.add_argument("--namespace", help="the C++ namespace; default: the header's name")
    _add_selection_option(parser)
    _add_strengths_option(parser)
    parser.add_argument(
        "--without",
        action="append",
        metavar="NAME",
        help="omit event, eta or phi from the random seed, if the ntuples lack it; may be repeated",
    )
    parser.set_defaults(run=_run_export)


def _run_export(options: argparse.Namespace) -> None:
    values = {name: getattr(options, name) for name in ("namespace", "apply_to", "strengths", "without")}
    overrides = {name: value for name, value in values.items() if value is not None}
    namespace = flowmorph.export(options.model, options.output, **overrides)
    print(f"Wrote {options.output}, with the namespace {namespace}")


def _add_cluster_options(parser: argparse.ArgumentParser) -> None:
    cluster = parser.add_mutually_exclusive_group()
    cluster.add_argument("--workers", metavar="N", type=int, help="start a local dask cluster of N processes")
    cluster.add_argument("--scheduler", metavar="ADDRESS", help="connect to the dask scheduler at this address")


def _add_selection_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--apply-to", metavar="CUT", help="leave objects that fail this cut unchanged")


def _add_strengths_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--strengths",
        nargs=2,
        type=float,
        metavar=("DOWN", "UP"),
        help="the systematic variations, as multiples of the correction; default: 0.5 1.5",
    )


def _parse_name_mapping(text: str) -> tuple[str, str]:
    model_name, _, input_name = text.partition("=")
    if not model_name or not input_name:
        raise argparse.ArgumentTypeError(f"expected MODEL_NAME=NAME, got {text!r}")
    return model_name, input_name
