"""`negaposi compare`."""

from argparse import Namespace

from negaposi_recipe.evaluation.comparison import Comparison, compare_systems, load_systems
from negaposi_recipe.metrics.scorer import Scorer
from negaposi_recipe.reporting import tables
from negaposi_recipe.utils.filesystem import require_new_path, write_text
from negaposi_recipe.utils.logging import print_result
lazy from negaposi_recipe.reporting.pages import render_comparison_page  # imports matplotlib


def _render_html(comparison: Comparison) -> str:
    return render_comparison_page(comparison)  # a direct reference in FORMATS would trigger the lazy import


FORMATS = {
    "text": tables.render_text,
    "markdown": tables.render_markdown,
    "latex": tables.render_latex,
    "csv": tables.render_csv,
    "html": _render_html,
}
FORMAT_BY_SUFFIX = {".md": "markdown", ".tex": "latex", ".csv": "csv", ".html": "html", ".htm": "html"}


def run_compare(arguments: Namespace) -> None:
    output = arguments.output and require_new_path(arguments.output)
    scorer = Scorer(arguments.spacy_model, arguments.wordnet)
    comparison = compare_systems(load_systems(arguments.runs, scorer, arguments.rescore))
    text = FORMATS[arguments.format or FORMAT_BY_SUFFIX.get(output.suffix.lower() if output else "", "text")](
        comparison
    )
    if output:
        write_text(output, text + "\n")
    print_result(f"{tables.render_text(comparison)}\n\nWrote {output}." if output else text)
