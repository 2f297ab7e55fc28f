import pytest
from hypothesis import given
from hypothesis import strategies as st

from negaposi_recipe.nlp.diff import find_error_spans


def insert_marks(text, spans):
    for start, end in reversed(spans):
        text = f"{text[:start]}[{text[start:end]}]{text[end:]}"
    return text


@pytest.mark.parametrize(
    ("good", "expected"),
    [
        ("It was written by Odile Varnock in 1999.", "It was written by [Tobren Quillby] in 1999."),
        ("It was by Ann Lee in 1999.", "It was by [Bo van der Berg] in [2004]."),
        ("It stars Ann and Bo.", "It stars [Cy] and [Dee]."),
        ("Gabriel García Márquez did.", "[Mario Vargas Llosa] did."),
        ("Ann Marsh directed Tin Loom.", "[Bo Quillby] directed [Barge]."),
        ("Alice paid Bob.", "[Bob] paid [Alice]."),
        ("Yes, you can.", "[No], you [cannot]."),
        ("Le train part de la gare.", "[Le chat de la voisine dort.]"),
        ("if x:\n    a()\n    b()", "if x:\n    a()[\n]b()"),
        ("It is Paris.", "It is [Rome]."),
        ("Ann Lee wrote it.", "[Bo van der Berg] wrote it."),
        ("You should not take it with milk.", "You should []take it with milk."),
        ("You should take it.", "You should [not] take it."),
        ("You can't go there.", "You [can] go there."),
        ("It costs $1,200.50 a year.", "It costs $[1,300.50] a year."),
        ("Yes. Keep it cold.", "Yes.[]"),
        ("The ferry leaves the harbour at nine in the morning.", "[I like the soup that they serve at the inn.]"),
        ("The book is on the table.", "[The weather is lovely in the north of Spain.]"),
        (
            "I loved it. Ann Lee made the film in Rome last year.",
            "I loved it. [Try some of the soup before you leave].",
        ),
        ("首都は東京です。", "首都は[大阪]です。"),
        ("C'est le café de Zoë.", "C'est le café de [Léa]."),
        ("It's Ann's.", "It’s [Bo’s]."),
        ("Two  spaces.", "Two spaces."),
    ],
)
def test_marks_what_a_person_would(good, expected):
    bad = expected.replace("[", "").replace("]", "")
    assert insert_marks(bad, find_error_spans(good, bad)) == expected


sentences = st.lists(st.sampled_from(["the", "cat", "sat", "not", ".", "Ann"]), max_size=10).map(" ".join)


@given(sentences, sentences)
def test_spans_are_ordered_and_exist_just_when_the_words_differ(good, bad):
    edges = [edge for span in find_error_spans(good, bad) for edge in span]
    assert edges == sorted(edges) and all(0 <= edge <= len(bad) for edge in edges)
    assert bool(edges) == (good != bad)
