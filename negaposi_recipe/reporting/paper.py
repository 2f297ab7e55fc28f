"""The paper's scores on OpenDialKG."""

from negaposi_recipe.config.schema import Config

# The paper's columns as metric keys. Its EF1 is assumed to be on lowercased text, as in MixCL.
COLUMNS = ("f1", "rouge_l", "bleu4", "meteor", "kf1", "ef1_lower")
# config: (corruption, a1, a2, a3), Test Seen, Test Unseen
_ROWS = {
    "baseline": (
        ("sentence", 1, 0.5, 0),
        "21.29 22.16 2.40 20.49 11.33 9.63",
        "20.95 21.56 2.15 20.07 10.15 7.56",
    ),
    "ours": (
        ("sentence", 1, 0.5, 0.8),
        "21.65 22.46 2.55 20.02 11.98 10.79",
        "21.17 21.94 2.20 19.59 10.60 8.12",
    ),
    "baseline_entity": (
        ("entity", 1, 0.5, 0),
        "21.20 22.19 1.91 18.99 11.54 8.03",
        "20.94 21.94 1.78 18.64 10.35 6.74",
    ),
    "ours_entity": (
        ("entity", 1, 0.5, 0.8),
        "22.59 22.48 2.34 19.66 11.98 9.25",
        "20.93 21.84 2.12 18.88 11.14 6.42",
    ),
    "baseline_span": (
        ("span", 1, 0.5, 0),
        "21.33 22.02 2.09 19.38 13.17 12.31",
        "20.25 21.25 1.80 18.56 11.91 8.67",
    ),
    "ours_span": (
        ("span", 1, 0.5, 0.8),
        "21.62 22.49 2.47 20.25 13.84 10.94",
        "20.92 21.87 2.06 19.63 12.43 7.44",
    ),
    "ablation_posi": (
        ("sentence", 1.8, 0.5, 0),
        "21.14 22.07 2.35 19.95 13.16 12.97",
        "20.09 21.09 1.80 18.72 12.01 8.98",
    ),
    "ablation_nega": (
        ("sentence", 1, 1.3, 0),
        "20.79 21.73 2.20 19.12 13.27 11.71",
        "19.94 20.91 1.75 18.27 12.34 10.08",
    ),
}
CONFIGS = tuple(_ROWS)


def get_paper_scores(name: str) -> dict[str, dict[str, float]]:
    splits = zip(("test_seen", "test_unseen"), _ROWS[name][1:], strict=True)
    return {split: dict(zip(COLUMNS, map(float, row.split()), strict=True)) for split, row in splits}


def find_nearest_row(config: Config) -> str:
    """Return the paper's row with the corruption and loss weights of `config`, or else "ours"."""
    key = config.dataset.corruption, config.loss.posi, config.loss.nega, config.loss.error
    return next((name for name, row in _ROWS.items() if row[0] == key), "ours")
