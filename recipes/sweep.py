"""Trains every combination of some settings, and scores each on validation data. No test set is touched.

    python recipes/sweep.py DIRECTORY --config ours --vary optimizer.lr=3e-5,1e-4 --vary loss.nega=0.5,2 max_steps=200

Rows are ranked by the loss on the good replies. eval.max_examples=0 skips generation. Run it again to resume.
"""

import argparse
import itertools
from pathlib import Path
from urllib.parse import quote

from negaposi_recipe.config.loader import load_config
from negaposi_recipe.recipe import run_recipe
from negaposi_recipe.reporting.tables import format_number, format_table
from negaposi_recipe.runs.directory import RunDirectory
from negaposi_recipe.utils.errors import UserError, handle_cli_errors
from negaposi_recipe.utils.filesystem import read_json

# valid_loss is left out: it cannot be compared between different weights of the loss.
COLUMNS = (
    "valid_loss_posi",
    "valid_chosen_logp",
    "valid_rejected_logp",
    "valid_error_logp",
    "valid_first_error_probability",
)
SCORES = ("f1", "kf1", "ef1", "unsupported", "copied", "length", "distinct2")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--config", required=True)
    parser.add_argument("--vary", action="append", required=True, metavar="KEY=A,B")
    arguments, shared = parser.parse_known_args()

    axes = [
        [f"{key}={value}" for value in values.split(",")]
        for key, _, values in (v.partition("=") for v in arguments.vary)
    ]
    configs = {
        " ".join(point): load_config(
            arguments.config,
            [
                *shared,
                *point,
                "eval.splits=valid",
                f"output_dir={arguments.directory / quote(','.join(point), safe='=,')}",
            ],
        )
        for point in itertools.product(*axes)
    }
    results = {}
    for name, config in configs.items():
        run_recipe(config)
        directory = RunDirectory(config.output_dir)
        if not (lines := [line for line in directory.read_log() if COLUMNS[0] in line]):
            raise UserError("A sweep needs validation data. Add a valid file to dataset.source.")
        results[name] = [
            *map(lines[-1].get, COLUMNS),
            *map(read_json(directory.metrics_path).get("valid", {}).get, SCORES),
        ]
    ranked = sorted(results.items(), key=lambda item: item[1][0])
    print(format_table(["", *COLUMNS, *SCORES], [[name, *map(format_number, values)] for name, values in ranked]))


if __name__ == "__main__":
    with handle_cli_errors():
        main()
