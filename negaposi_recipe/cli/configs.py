"""`negaposi ls` and `negaposi cp`."""

from argparse import Namespace

from negaposi_recipe.config.loader import format_yaml, list_shipped_configs, load_config, merge_config
from negaposi_recipe.utils.filesystem import read_text, require_new_path, write_text
from negaposi_recipe.utils.logging import print_result


def run_ls(_: Namespace) -> None:
    configs = {name: path for name, path in list_shipped_configs().items() if name != "base"}
    for name, path in configs.items():
        summary = read_text(path).splitlines()[0].removeprefix("# ")
        print_result(f"{name:{max(map(len, configs))}}  {summary}")


def run_cp(arguments: Namespace) -> None:
    overrides = [f"output_dir=runs/{arguments.file.stem}", *arguments.overrides]
    load_config(arguments.name, overrides)  # validates
    write_text(require_new_path(arguments.file), format_yaml(merge_config(arguments.name, overrides, resolve=False)))
    print_result(f"Wrote {arguments.file}. Run it with: tune run negaposi_recipe --config {arguments.file}")
