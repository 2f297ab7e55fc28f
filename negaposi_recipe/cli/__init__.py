"""The `negaposi` command. Each subcommand's module is imported only when it runs."""

from negaposi_recipe.cli.parser import main

__all__ = ["main"]
