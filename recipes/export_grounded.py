"""Writes OpenDialKG's turns that have knowledge as records. Only those are mined, or count in `unsupported`.

python recipes/export_grounded.py DIRECTORY [ARCHIVE]
"""

import argparse
from pathlib import Path

from negaposi_recipe.data.sources import load_corpus
from negaposi_recipe.utils.errors import handle_cli_errors
from negaposi_recipe.utils.filesystem import write_jsonl


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("source", nargs="?", default="opendialkg")
    arguments = parser.parse_args()
    corpus = load_corpus(arguments.source)
    for kind in "train", "valid", "test":
        records = (
            {
                "dialogue_id": example.dialogue_id,
                "history": [turn.content for turn in example.history[-3:]],
                "knowledge": example.knowledge,
                "response": example.response,
            }
            for name, examples in corpus.splits.items()
            for example in examples
            if name.startswith(kind) and example.knowledge
        )
        write_jsonl(arguments.directory / f"{kind}.jsonl", records)


if __name__ == "__main__":
    with handle_cli_errors():
        main()
