"""`negaposi score`."""

import json
from argparse import Namespace

from negaposi_recipe.data.readers.files import SUFFIXES, split_suffix
from negaposi_recipe.metrics.rows import read_plain_rows, read_rows
from negaposi_recipe.metrics.scorer import Scorer
from negaposi_recipe.metrics.statistics import bootstrap_metrics
from negaposi_recipe.reporting.tables import format_interval, format_number, format_table
from negaposi_recipe.utils.errors import UserError
from negaposi_recipe.utils.logging import log_info, print_result


def run_score(arguments: Namespace) -> None:
    path = arguments.file
    if arguments.references:
        rows = read_plain_rows(path, arguments.references, arguments.knowledge)
    elif path.is_dir():
        raise UserError(f"{path} is a directory. Give a file of generations, or use `negaposi evaluate {path}`.")
    elif split_suffix(path)[1] not in SUFFIXES or arguments.knowledge:
        raise UserError(f"Give a table ({', '.join(SUFFIXES)}), or two plain files: PREDICTIONS REFERENCES.")
    else:
        rows = read_rows(path)
    scores = Scorer(arguments.spacy_model, arguments.wordnet)(rows)
    values = scores.get_values()
    if arguments.json:
        print_result(json.dumps(values))
    else:
        (estimates,) = bootstrap_metrics([scores.numbers], [row.dialogue_id for row in rows])
        lines = [[name, format_number(values[name]), format_interval(estimates.get(name))] for name in values]
        print_result(format_table(["", f"{len(rows):,} replies", "95% interval"], lines))
    for reason in dict.fromkeys(scores.missing.values()):
        log_info(f"Some scores are not available. {reason}")
    log_info(f"Signature: {json.dumps(scores.signature)}")
