"""The output at the end of a run: scores in the terminal, and `report.html`."""

from negaposi_recipe.evaluation.comparison import System
from negaposi_recipe.reporting.pages import render_report_page
from negaposi_recipe.reporting.tables import format_scores_table
from negaposi_recipe.runs.directory import RunDirectory
from negaposi_recipe.utils.filesystem import write_text
from negaposi_recipe.utils.logging import log_info, print_result

SHOWN_REPLY_COUNT = 4  # per split, if the base model was evaluated too


def publish_results(run: RunDirectory, system: System, base: System | None = None) -> None:
    """Print the scores of `system`, beside those of the `base` model if given, and write the report."""
    columns = {}
    for split, scores in system.scores.items():
        if base:
            columns[f"{split}, before"] = base.scores[split].get_values()
            rows = list(zip(base.rows[split], system.rows[split], strict=True))
            for before, after in rows[:: len(rows) // SHOWN_REPLY_COUNT + 1]:
                print_result(f"\n{after.prompt}\n  before:    {before.prediction!r}\n  after:     {after.prediction!r}")
                print_result(f"  reference: {after.reference!r}")
        columns[f"{split}, after" if base else split] = scores.get_values()
    if columns:
        print_result(f"\n{format_scores_table(columns)}\n")
    else:
        log_info("Nothing was scored: there is no test or validation data, or eval.max_examples is 0.")
    for reason in dict.fromkeys(reason for scores in system.scores.values() for reason in scores.missing.values()):
        log_info(f"Some scores are not available. {reason}")
    write_text(run.report_path, render_report_page(run, system, base))
    print_result(f"Report: {run.report_path}")
