"""Simulations in which the truth is known. Turns within a dialogue are strongly alike, as real ones are."""

import numpy as np
import pytest
from scipy import stats

from negaposi_recipe.metrics.statistics import bootstrap_metrics

TRIALS = 600  # one standard error of a share near 5% is then 0.9 points


def sample_scores(rng, dialogue):
    """Skewed scores with a true mean of 20."""
    values = rng.beta(1, 4, dialogue.max() + 1)[dialogue] * rng.uniform(0.5, 1.5, len(dialogue))
    return {"f1": np.stack([values, np.ones(len(values))], 1)}


def simulate_trials(dialogues, by_dialogue=True, trials=TRIALS):
    """How often the interval holds the truth, and how often two equal systems are called different."""
    rng, covered, different = np.random.default_rng(0), 0, 0
    for trial in range(trials):
        dialogue = np.repeat(np.arange(dialogues), rng.integers(2, 10, dialogues))
        ids = [str(n) if by_dialogue else "" for n in dialogue]
        a, b = bootstrap_metrics(
            [sample_scores(rng, dialogue), sample_scores(rng, dialogue)], ids, resamples=400, seed=trial
        )
        low, high = a["f1"].get_interval()
        covered += low <= 20 <= high
        different += a["f1"].subtract(b["f1"]).get_p_value() < 0.05
    return covered / trials, different / trials


@pytest.mark.parametrize("dialogues", [30, 600])
def test_intervals_cover_95_percent_and_equal_systems_differ_5_percent(dialogues):
    covered, different = simulate_trials(dialogues)
    assert covered == pytest.approx(0.95, abs=0.025)
    assert different == pytest.approx(0.05, abs=0.025)


def test_resampling_single_turns_would_not():
    covered, different = simulate_trials(30, by_dialogue=False, trials=150)
    assert covered < 0.8 and different > 0.2


def test_a_small_paired_difference_gets_about_scipys_answer():
    rng = np.random.default_rng(1)
    first = rng.uniform(size=300)
    second = first + rng.normal(0.002, 0.02, 300)
    a, b = bootstrap_metrics(
        [{"f1": [(v, 1) for v in values]} for values in (first, second)], [""] * 300, resamples=20_000
    )
    difference, expected = b["f1"].subtract(a["f1"]), stats.ttest_rel(100 * second, 100 * first)
    assert difference.get_p_value() == pytest.approx(expected.pvalue, abs=0.01)
    assert difference.get_interval() == pytest.approx(tuple(expected.confidence_interval()), abs=0.01)
    assert a["f1"].subtract(a["f1"]).get_p_value() == 1


def test_too_few_dialogues_get_no_interval():
    (result,) = bootstrap_metrics([{"f1": [(0.1, 1), (0.5, 1)] * 5}], ["a", "b"] * 5)
    assert (result["f1"].value, result["f1"].get_interval()) == (pytest.approx(30), None)


def test_a_zero_count_has_a_positive_upper_bound_and_differences_stay_in_range():
    never, mostly = bootstrap_metrics(
        [{"unsupported": [(value, 1) for value in values]} for values in ([0] * 8, [1] * 7 + [0])], [""] * 8
    )
    assert never["unsupported"].get_interval() == pytest.approx(100 * np.array(stats.binomtest(0, 8).proportion_ci()))
    assert never["unsupported"].subtract(mostly["unsupported"]).get_interval()[0] == -100
