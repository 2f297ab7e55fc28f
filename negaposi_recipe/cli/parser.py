"""Argument parsing and dispatch."""

import argparse
import importlib
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from negaposi_recipe.utils.errors import UserError, handle_cli_errors
from negaposi_recipe.version import VERSION


def _make_positive_parser(number_type: type, maximum: float = math.inf) -> Callable[[str], Any]:
    def parse_positive(text: str) -> Any:
        if not 0 < (value := number_type(text)) <= maximum:
            raise argparse.ArgumentTypeError("must be > 0" + (f" and <= {maximum}" if maximum < math.inf else ""))
        return value

    return parse_positive


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="negaposi",
        description="Train on good replies and on the wrong tokens of bad ones.",
        epilog="To train: tune run negaposi_recipe --config NAME [key=value ...]",
    )
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, module: str, summary: str, overrides: bool = False) -> Callable[..., Any]:
        epilog = "Config keys can be set as key=value." if overrides else None
        subparser = commands.add_parser(name, help=summary, description=summary, epilog=epilog)
        subparser.set_defaults(module=module, command=name, accepts_overrides=overrides)
        return subparser.add_argument

    def add_scoring_options(add: Callable[..., Any]) -> None:
        add("--spacy-model", default="en_core_web_sm", help="a name or a directory (default: %(default)s)")
        add("--wordnet", help="WordNet's directory or NLTK's zip (default: found or fetched)")

    add_command("ls", "configs", "list the shipped configs")

    add = add_command("cp", "configs", "write a complete config, to edit", overrides=True)
    add("name")
    add("file", type=Path)

    add = add_command("triplets", "triplets", "see or export what will be trained on", overrides=True)
    add("--config", required=True, help="a shipped name or a YAML file")
    add("-n", "--show", type=int, default=10, metavar="N", help="how many to show (default: %(default)s)")
    add("--notes", action="store_true", help="list every skipped or changed record, with its reason")
    add("--split", choices=["train", "valid"], default="train")
    add(
        "--epoch",
        type=_make_positive_parser(int),
        default=1,
        help="the epoch of the corruptions (default: %(default)s)",
    )
    add(
        "--output",
        "--export",
        type=Path,
        metavar="FILE",
        help="write all as JSON Lines, in TRL's preference format",
    )

    add = add_command("generate", "generate", "reply to a file of contexts, or chat", overrides=True)
    add("run", metavar="RUN", help="a run's directory, a model's directory or a Hub id")
    add("--input", type=Path, metavar="FILE", help="contexts, in any record shape; without it, chat")
    add("--output", type=Path, metavar="FILE", help="JSON Lines (default: standard output)")
    add("--knowledge", default="", help="for the chat; /knowledge TEXT changes it")
    add("--max-new-tokens", type=_make_positive_parser(int), metavar="N")
    add("--sample", action="store_true", help="sample, at temperature 1 unless given; the default is greedy")
    add("--temperature", type=_make_positive_parser(float), help="sample at this temperature")
    add(
        "--top-p",
        type=_make_positive_parser(float, 1),
        help="sample from the likeliest tokens that hold this much probability",
    )
    add("--seed", type=int, default=0)

    add = add_command("evaluate", "evaluate", "score a finished run again, or any model on a file", overrides=True)
    add("run", metavar="RUN", help="a run's directory, a model's directory or a Hub id")
    add("--data", type=Path, metavar="FILE", help="score on all of this file's records")
    add("--output", type=Path, metavar="DIRECTORY", help="a new directory for the results; needed with --data")

    add = add_command("score", "score", "score any system's generations")
    add(
        "file",
        metavar="FILE",
        type=Path,
        help="a table with prediction and reference, or one prediction a line",
    )
    add(
        "references",
        metavar="REFERENCES",
        type=Path,
        nargs="?",
        help="one reference a line, if FILE is plain",
    )
    add("--knowledge", type=Path, metavar="FILE", help="one turn's knowledge a line, if FILE is plain")
    add("--json", action="store_true", help="print the scores as one JSON object")
    add_scoring_options(add)

    add = add_command("compare", "compare", "differences between runs, with intervals and tests")
    add(
        "runs",
        metavar="RUN",
        type=Path,
        nargs="+",
        help="runs or files of generations; the first is the baseline",
    )
    add(
        "--format",
        choices=["text", "markdown", "latex", "csv", "html"],
        help="default: from --output's suffix, or text",
    )
    add("--output", type=Path, metavar="FILE")
    add("--rescore", action="store_true", help="score all again, so that their signatures match")
    add_scoring_options(add)
    return parser


def main() -> None:
    arguments, overrides = build_parser().parse_known_args()
    arguments.overrides = overrides
    logging.getLogger("torchao").setLevel(logging.ERROR)  # it warns about unused C++ extensions
    with handle_cli_errors():
        if overrides and not arguments.accepts_overrides:
            raise UserError(f"negaposi {arguments.command} does not take {overrides[0]}. See its --help.")
        module = importlib.import_module(f"negaposi_recipe.cli.{arguments.module}")
        getattr(module, f"run_{arguments.command}")(arguments)
