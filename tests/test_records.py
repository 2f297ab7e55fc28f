"""Record shapes, labels and spans."""

import pytest

from negaposi_recipe.types import Message, Negative
from negaposi_recipe.utils.errors import UserError
from tests.support.records import list_errors, list_skip_reasons, make_messages, read_dicts


@pytest.mark.parametrize(
    ("knowledge", "expected"),
    [("A fact", "A fact"), (["A", "B"], "A; B"), ([["Tin Loom", "written_by", "Ann"]], "Tin Loom written by Ann")],
)
def test_history_and_knowledge(knowledge, expected):
    (example,) = read_dicts({"history": ["Hi", "Who?"], "knowledge": knowledge, "response": " Ann. "})
    assert example.history == (Message("assistant", "Hi"), Message("user", "Who?"))
    assert (example.knowledge, example.response) == (expected, "Ann.")


def test_marks_in_a_bad_reply_are_its_error_spans():
    pair = {"history": ["Who?"], "chosen": "It is not by Ann Lee."}
    marked, plain = read_dicts(pair | {"rejected": " It is [[]]by [[Bo Marsh]]."}, pair | {"rejected": "No."})
    assert marked.rejected == (Negative("It is by Bo Marsh.", ((6, 6), (9, 17))),)
    assert plain.rejected == (Negative("No."),)


def test_only_the_assistants_turns_are_targets():
    first, second = read_dicts(
        {"messages": [{"role": "system", "content": "Be kind."}, *make_messages("a", "b", "c", "d", "e")]}
    )
    assert (first.response, second.response, first.dialogue_id) == ("b", "d", second.dialogue_id)
    assert [turn.content for turn in second.history] == ["Be kind.", "a", "b", "c"]


@pytest.mark.parametrize(
    "record",
    [
        {
            "prompt": make_messages("Who?"),
            "chosen": make_messages("", "Ann")[1:],
            "rejected": make_messages("", "Bo")[1:],
        },
        {"chosen": make_messages("Who?", "Ann"), "rejected": make_messages("Who?", "Bo")},
        {
            "prompt": "Who?",
            "chosen": make_messages("Who?", "Ann"),
            "rejected": make_messages("Who?", "Bo"),
            "messages": make_messages("x", "y"),
        },
        {"messages": make_messages("Who?"), "chosen": "Ann", "rejected": "Bo"},
        {
            "prompt": make_messages("Who?"),
            "chosen": make_messages("Who?", "Ann"),
            "rejected": make_messages("", "Bo")[1:],
        },
        {"prompt": make_messages("Who?"), "chosen": "Ann", "rejected": ["Bo"]},
        {
            "chosen": make_messages("Who?", [{"type": "text", "content": "Ann"}]),
            "rejected": [make_messages("Who?", "Bo")],
        },
        {"history": ["Who?"], "response": "Ann", "rejected": "Bo"},
    ],
)
def test_conversational_pairs(record):
    (example,) = read_dicts(record)
    assert (example.history, example.response, example.rejected) == (
        (Message("user", "Who?"),),
        "Ann",
        (Negative("Bo"),),
    )


def test_an_implicit_prompt_ends_between_words_and_spans_follow():
    (example,) = read_dicts({"chosen": "The sky is blue.", "rejected": "The sky is black.", "error_spans": [[11, 16]]})
    assert (example.prompt, example.response) == ("The sky is", " blue.")
    assert example.rejected == (Negative(" black.", ((1, 6),)),)


def test_several_rejected_replies_each_have_their_spans():
    (example,) = read_dicts(
        {"history": ["?"], "chosen": "Ann", "rejected": ["  Bo b", "Cy"], "error_spans": [[[2, 4]], None]}
    )
    assert example.rejected == (Negative("Bo b", ((0, 2),)), Negative("Cy"))


ASK = {"history": "When?"}
PAIR = ASK | {"chosen": "At 9 on Monday.", "rejected": "At 7 on Friday."}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (ASK | {"rejected": "At 7.", "error_spans": [[3, 4]]}, ["7"]),
        (ASK | {"rejected": "At 7."}, ["At 7."]),
        (ASK | {"response": "At [[7]]."}, ["7"]),
        (ASK | {"completion": "At 7.", "error_spans": ["7"]}, ["7"]),
        ({"prompt": "When?\n", "completion": "At 7.", "label": False}, ["At 7."]),
        ({"prompt": make_messages("When?"), "completion": make_messages("", "At 7.")[1:], "label": 0}, ["At 7."]),
        ({"messages": make_messages("When?", " At 7."), "error_spans": [{"start": 4, "end": 5}]}, ["7"]),
        ({"messages": make_messages("Hi", "Hello", "When?", "At 7."), "label": "FALSE"}, ["At 7."]),
        ({"conversations": [{"from": "human", "value": "When?"}, {"from": "gpt", "value": "At [[7]]."}]}, ["7"]),
    ],
)
def test_a_reply_with_errors_is_never_a_good_reply(record, expected):
    (example,) = read_dicts(record)
    (negative,) = example.rejected
    assert (example.response, negative.text, list_errors(negative)) == ("", "At 7.", expected)


def test_marks_in_an_earlier_turn_make_it_a_bad_reply_and_leave_the_history_clean():
    first, second = read_dicts({"messages": make_messages("When?", "At [[7]].", "Sure?", "No, at 9.")})
    assert (first.response, list_errors(first.rejected[0])) == ("", ["7"])
    assert (second.history[1].content, second.response) == ("At 7.", "No, at 9.")


def test_an_empty_span_list_marks_nothing():
    assert read_dicts(PAIR | {"error_spans": []})[0].rejected[0].spans == ()
    assert read_dicts(ASK | {"response": "At 9.", "error_spans": []})[0].response == "At 9."
    assert list_skip_reasons(ASK | {"rejected": "At 7.", "error_spans": []}, PAIR | {"chosen": ""}) == {
        "records with no good reply and no marked error": 1,
        "records with an empty chosen and no marked error": 1,
    }


def test_nested_spans_are_filtered_and_weighted_by_type():
    errors = [
        {"Error Type": "Wrong-Fact", "start": 3, "end": 4, "text": "7", "weight": 2},
        {"Error Type": "Style", "start": 0, "end": 2},
        {"Error Type": "Other", "text": "Friday"},
    ]
    record = ASK | {"output": "At 7 on Friday.", "feedback": {"errors": errors, "fixed-output": "At 9 on Monday."}}
    column_map = {"rejected": "output", "error_spans": "feedback.errors", "chosen": "feedback.fixed-output"}
    (example,) = read_dicts(
        record, column_map=column_map, span_label_field="error type", span_weights={"wrong fact": 1.5, "Style": 0}
    )
    (negative,) = example.rejected
    assert (list_errors(negative), negative.weights, negative.labels) == (
        ["7", "Friday"],
        (3, 1),
        ("Wrong-Fact", "Other"),
    )
    with pytest.raises(UserError, match="has wrong_fac, but this type is Wrong-Fact"):
        read_dicts(record, column_map=column_map, span_label_field="error type", span_weights={"Wrong-Fac": 0})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"error_spans": [{"start": 3, "end": 4, "text": "9"}]}, "selects '7', not '9'"),
        ({"error_spans": ["Sunday"]}, "does not occur"),
        ({"error_spans": [" "]}, "more than once"),
        ({"error_spans": [{"start": 3, "end": 4, "weight": -1}]}, "weight must be"),
        ({"rejected": "Dear [[NAME]]."}, r"placeholder.*dataset\.marks"),
        ({"rejected": "Use [[a[1]]]."}, r"dataset\.marks"),
        ({"rejected": "At [[7]] on [[Friday]."}, r"not closed.*dataset\.marks"),
        ({"chosen": "At [[9]] on Monday."}, r"the good reply has.*dataset\.marks"),
        ({"rejected": None, "label": "sports"}, r"column_map\.label=null"),
        ({"rejected": None, "label": True, "error_spans": ["9"]}, "true, but the reply has marked errors"),
        ({"chat_template_kwargs": {"tokenize": True}}, "tokenize is set by the recipe"),
    ],
)
def test_an_ambiguous_record_is_refused(change, message):
    with pytest.raises(UserError, match=f"here, field .*{message}"):
        read_dicts(PAIR | change)


@pytest.mark.parametrize("code", ["Use [[ -f x ]].", "It is [[1, 2], [3, 4]].", 'Use df[["a"]].', "Use `x[[i]]`."])
def test_brackets_in_code_stay_text_whatever_other_records_have(code):
    marked = PAIR | {"rejected": "At [[7]]."}
    bad, good, *_ = read_dicts(
        PAIR | {"rejected": code}, ASK | {"response": code}, marked, marked | {"history": "Well?"}
    )
    assert bad.rejected == (Negative(code),) and good.response == code


def test_the_marks_setting_overrides_detection():
    record = PAIR | {"rejected": "Use [[a[1]]]."}
    assert list_errors(read_dicts(record, marks=True)[0].rejected[0]) == ["a[1]"]
    assert read_dicts(record, marks=False)[0].rejected == (Negative("Use [[a[1]]]."),)


def test_a_string_prompt_is_raw_only_with_its_own_separator():
    records = [{"prompt": prompt, "completion": reply} for prompt, reply in (("Q", "A"), ("Q\n", "A"), ("Q", " A"))]
    assert [example.prompt for example in read_dicts(*records)] == [None, "Q\n", "Q"]
    assert [example.prompt for example in read_dicts(*records, prompt_format="raw")] == ["Q", "Q\n", "Q"]
    assert {example.history for example in read_dicts(*records, prompt_format="chat")} == {(Message("user", "Q"),)}


@pytest.mark.parametrize(
    ("knowledge", "expected"),
    [
        ([{"title": "Hours", "text": "At 9."}, {"text": "Not Sundays."}], "Hours: At 9.\nNot Sundays."),
        ([["Hours", "We open at 9.", "We close at 5."]], "Hours: We open at 9. We close at 5."),
    ],
)
def test_documents_a_system_column_and_a_conversation_id(knowledge, expected):
    (example,) = read_dicts(PAIR | {"knowledge": knowledge, "system": "Be brief.", "conversation_id": 4, "selected": 1})
    assert (example.knowledge, example.triples, example.dialogue_id) == (expected, (), "4")
    assert example.history == (Message("system", "Be brief."), Message("user", "When?"))


def test_what_is_not_trained_on_is_counted():
    messages = make_messages("a", "b", "c", "d")
    messages[1]["masked"] = True
    parted = {"chosen": make_messages("a", "b", "c", "d"), "rejected": make_messages("a", "x", "c", "y")}
    assert [example.response for example in read_dicts({"messages": messages}, parted)] == ["d"]
    assert list_skip_reasons({"messages": messages, "source": "x"}, parted) == {
        "assistant turns that are masked": 1,
        "pairs that part before their last message": 1,
        "values in fields that are not read (source)": 1,
    }
