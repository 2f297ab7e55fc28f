import json
import math
import subprocess
import sys
import warnings
from random import Random

import pytest
import sacrebleu
from nltk.tokenize import NLTKWordTokenizer
from nltk.translate.bleu_score import sentence_bleu
from nltk.translate.meteor_score import meteor_score
from nltk.translate.nist_score import corpus_nist
from rouge_score.rouge_scorer import RougeScorer

from negaposi_recipe.metrics.definitions import METRICS
from negaposi_recipe.metrics.overlap import tokenize_text
from negaposi_recipe.metrics.rows import Row
from negaposi_recipe.metrics.scorer import Scorer
from negaposi_recipe.nlp import resources
from negaposi_recipe.nlp.language import is_foreign_language
from tests.support.runs import save_jsonl


def score_rows(*rows):
    return Scorer()([Row(*row) for row in rows]).get_values()


def test_on_ascii_text_nothing_differs_from_the_reference_libraries():
    rng = Random(0)
    pool = "The the a film movie big large stars starred isn't 3.5 well-made , it_is Ann's (good) is by".split()  # noqa: SIM905
    references = [rng.choices(pool, k=rng.randrange(1, 16)) for _ in range(150)]
    replies = [[rng.choice(pool) if rng.random() < 0.3 else w for w in r if rng.random() < 0.85] for r in references]
    pairs = [(" ".join(a), " ".join(b) + ".") for a, b in zip(replies, references, strict=True)]
    split = [[NLTKWordTokenizer().tokenize(text.lower()) for text in pair] for pair in pairs]
    wordnet = resources.load_wordnet(resources.find_wordnet(None))

    def compute_mean(values):
        return 100 * sum(values) / len(pairs)

    with warnings.catch_warnings(action="ignore"):
        expected = {
            "rouge_l": compute_mean(RougeScorer(["rougeL"]).score(b, a)["rougeL"].fmeasure for a, b in pairs),
            "bleu2": compute_mean(sentence_bleu([b], a, (0.5, 0.5)) for a, b in split),
            "bleu4": compute_mean(sentence_bleu([b], a) for a, b in split),
            "meteor": compute_mean(meteor_score([b], a, wordnet=wordnet) for a, b in split),
            "nist": corpus_nist([[b] for _, b in split], [a for a, _ in split], 5),
            "sacrebleu": sacrebleu.corpus_bleu([a for a, _ in pairs], [[b for _, b in pairs]]).score,
        }
    values = score_rows(*pairs)
    assert min(expected.values()) > 1
    assert {name: values[name] for name in expected} == pytest.approx(expected, rel=1e-9)


def test_long_texts_get_the_same_rouge():
    reply, reference = (" ".join(Random(seed).choices(["ab", "cd", "ef", "gh"], k=400 + seed)) for seed in (0, 50))
    expected = RougeScorer(["rougeL"]).score(reference, reply)["rougeL"].fmeasure
    assert score_rows((reply, reference))["rouge_l"] == pytest.approx(100 * expected)


def test_each_sentence_gives_up_its_full_stop():
    assert tokenize_text("It isn't. Go!") == ["it", "is", "n't", ".", "go", "!"]


def test_overlap_worked_out_by_hand():
    values = score_rows(("the cat sat on mats", "The cat sat on rugs", "cat likes mats"), ("no", "yes"))
    assert values["f1"] == pytest.approx(75 / 2)
    assert values["rouge_l"] == pytest.approx(80 / 2)
    assert values["bleu2"] == pytest.approx(100 * (4 / 5 * 3 / 4) ** (1 / 2) / 2)
    assert values["bleu4"] == pytest.approx(100 * (4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** (1 / 4) / 2)
    assert values["sacrebleu"] == pytest.approx(100 * (3 / 6 * 2 / 4 * 1 / 3 * 0.5 / 2) ** (1 / 4))  # it keeps case
    assert values["nist"] == pytest.approx(4 * math.log2(6) / 6)
    assert (values["kf1_grounded"], values["kf1"]) == pytest.approx((100 * 4 / 7, 100 * 2 / 7))
    assert score_rows(("a big car", "a big auto"))["meteor"] == pytest.approx(100 * (1 - 0.5 / 27))


def test_entities_worked_out_by_hand():
    knowledge = "Barack Obama born in Hawaii"
    scores = Scorer()(
        [
            Row("Barack Obama was born in Texas.", "Barack Obama was born in Hawaii.", knowledge),
            Row(
                "He was born in Hawaii, not in France, and has two homes today.",
                "I do not know.",
                knowledge,
                prompt="Was it France?",
            ),
            Row("Barack Obama born in Hawaii.", "I do not know.", knowledge),
            Row("I live in Texas.", "I do not know."),
        ]
    )
    values = scores.get_values()
    assert (values["ef1"], values["unsupported"], values["copied"]) == pytest.approx((200 / 3, 100 / 3, 100 / 3))
    assert scores.unsupported == [[(25, 30)], [], [], []]
    assert score_rows(("we went to FRANCE in 1999.", "We went to Germany in 1999."))["ef1_lower"] == pytest.approx(50)


def test_degeneracy_worked_out_by_hand():
    rows = [Row("go go go go go", "x", finished=False), Row("", "x", finished=True), Row("go on", "x", finished=True)]
    values = Scorer()(
        [row._replace(reference_nll=n * math.log(5), reference_tokens=n) for n, row in enumerate(rows)]
    ).get_values()
    expected = {
        "length": 7 / 3,
        "empty": 100 / 3,
        "cut_off": 100 / 3,
        "distinct2": 40,
        "repetition": 200 / 9,
        "perplexity": 5,
    }
    assert {name: values[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(("reply", "f1"), [("Yes", 100), ("", 0), ("?!", 0)])
def test_short_and_empty_replies_get_scores_and_absent_things_do_not(reply, f1):
    values = score_rows((reply, "Yes"))
    assert values["f1"] == f1 and values["nist"] == 0
    absent = {"ef1", "ef1_lower", "kf1", "kf1_grounded", "unsupported", "copied", "cut_off", "distinct2", "perplexity"}
    assert {name for name, value in values.items() if value is None} == absent


def test_speaker_tags_are_never_scored():
    plain = score_rows(("Hello there", "Good day there"), ("Note: yes", "Note: no"))
    assert plain == score_rows(
        ("User2: Hello there", "User2: Good day there"), ("<bot> Note: yes", "Assistant: Note: no")
    )
    assert plain["f1"] == pytest.approx((40 + 50) / 2)


def test_other_scripts():
    values = score_rows(("首都は大阪です。", "首都は東京です。"))
    assert (values["f1"], values["rouge_l"]) == pytest.approx((500 / 7, 500 / 7))
    assert min(values[name] for name in ("bleu2", "sacrebleu", "nist", "meteor")) > 0
    assert "spacy_model" in Scorer()([Row("東京です。", "東京です。")]).missing["ef1"]
    assert score_rows(("côté", "cote"))["rouge_l"] == 0
    assert (
        score_rows(("cafe\u0301 «чай»", "Café чай"))["f1"] == score_rows(("हिन्दी भाषा", "हिन्दी भाषा"))["rouge_l"] == 100
    )


@pytest.mark.parametrize(
    ("text", "foreign"),
    [
        ("Ich weiß nicht, wer das Buch geschrieben hat, aber es ist gut.", True),
        ("No sé quién escribió el libro, pero es muy bueno.", True),
        ("Я не знаю.", True),
        ("Sijui nani aliandika kitabu hiki lakini ni kizuri sana. " * 6, True),
        ("Tom Quillby. Tom Tessick. Meg Varnock. Tom Lee. Meg Marsh.", False),
        ("The shop is called 東京中央卸売市場豊洲.", False),
        ("I liked Le Chat de la Rue, and so did Zoë.", False),
        ("Paris. 1999. Odile Varnock. Rio de Janeiro. Los Angeles.", False),
    ],
)
def test_only_plainly_foreign_text_is_foreign(text, foreign):
    assert is_foreign_language([text], "en") == foreign


def test_the_score_command_reads_every_form_alike(negaposi, tmp_path):
    pairs = [("It is big", "It is large"), ("", "Yes"), ("12", "12")]
    save_jsonl(tmp_path / "g.jsonl", [{"prediction": a, "reference": b} for a, b in pairs])
    (tmp_path / "g.csv").write_text("\ufeffPrediction;Reference\r\n" + "".join(f"{a};{b}\r\n" for a, b in pairs))
    (tmp_path / "p.txt").write_text("It is big\r\n\r\n12\r\n\r\n")
    (tmp_path / "r.txt").write_text("It is large\nYes\n12")
    for files in ["g.jsonl"], ["g.csv"], ["p.txt", "r.txt"]:
        assert json.loads(negaposi("score", *(tmp_path / name for name in files), "--json")) == score_rows(*pairs)
    assert [line.split()[0] for line in negaposi("score", tmp_path / "g.csv").splitlines()[2:]] == list(METRICS)

    (tmp_path / "r.txt").write_text("It is large\nYes\n")
    assert "p.txt has 3 and" in negaposi("score", tmp_path / "p.txt", tmp_path / "r.txt", fails=True)
    save_jsonl(tmp_path / "g.jsonl", [{"prediction": "a"}])
    assert "line 1, field reference: missing" in negaposi("score", tmp_path / "g.jsonl", fails=True)


def test_scoring_loads_no_language_model(tmp_path):
    path = save_jsonl(tmp_path / "g.jsonl", [{"prediction": "a", "reference": "a"}])
    check = "assert not {'torchtune', 'transformers'} & set(sys.modules)"
    program = f"import sys; from negaposi_recipe.cli import main; main(); {check}"
    subprocess.run([sys.executable, "-c", program, "score", path], check=True, capture_output=True)
