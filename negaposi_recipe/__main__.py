"""The entry point of `tune run negaposi_recipe --config NAME [key=value ...]`."""

import argparse

from negaposi_recipe.config.loader import load_config
from negaposi_recipe.utils.errors import handle_cli_errors
lazy from negaposi_recipe.recipe import run_recipe


def main() -> None:
    parser = argparse.ArgumentParser(prog="tune run negaposi_recipe", usage="%(prog)s --config NAME [key=value ...]")
    parser.add_argument("--config", required=True, help="a name from `negaposi ls`, or a YAML file")
    arguments, overrides = parser.parse_known_args()
    with handle_cli_errors():
        config = load_config(arguments.config, overrides)
        run_recipe(config)


if __name__ == "__main__":
    main()
