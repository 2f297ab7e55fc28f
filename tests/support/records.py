"""Reading records in tests."""

from collections import Counter

from negaposi_recipe.data.options import ReadOptions
from negaposi_recipe.data.records import RecordReader


def read_dicts(*records, **options):
    return RecordReader(ReadOptions(**options)).read_examples(("here", record) for record in records)


def list_skip_reasons(*records, **options):
    reader = RecordReader(ReadOptions(**options))
    reader.read_examples(("here", record) for record in records)
    return reader.skipped + Counter(note.reason.removeprefix("skipped: ") for note in reader.notes)


def make_messages(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": content} for i, content in enumerate(contents)]


def make_call(name, **arguments):
    return {"id": "call00001", "type": "function", "function": {"name": name, "arguments": arguments}}


def list_errors(negative):
    return [negative.text[start:end] for start, end in negative.spans]


def decode_errors(tokenizer, negative):
    return tokenizer.hf.decode(
        [token for token, is_error in zip(negative.tokens, negative.errors, strict=True) if is_error]
    )
