"""spaCy's entities and phrases in replies, cached by content."""

from collections.abc import Iterator, Sequence
from typing import Any

from negaposi_recipe.nlp.language import check_language
from negaposi_recipe.nlp.resources import find_spacy_model, get_spacy_model_version, load_spacy
from negaposi_recipe.utils.filesystem import compute_digest, load_or_compute
from negaposi_recipe.utils.logging import track_progress

ANALYSIS_VERSION = 1  # increment when the rules below change, to invalidate caches
TypedSpan = tuple[int, int, str]  # start, end, kind
_COMPLEMENTS = {"dobj", "obj", "dative", "ccomp", "xcomp", "prep", "prt", "acomp"}
_QUANTITIES = ("CARDINAL", "ORDINAL", "DATE", "TIME", "QUANTITY", "PERCENT", "MONEY")


def analyze_texts(texts: Sequence[str], task: str, spacy_model: str) -> dict[str, list[TypedSpan]]:
    """Return the typed spans of each text. `task` is "entities" or "phrases"."""
    directory = find_spacy_model(spacy_model)
    unique_texts = list(dict.fromkeys(texts))

    def run_pipeline() -> list[list[TypedSpan]]:
        check_language(unique_texts, directory)
        extract = _extract_entities if task == "entities" else _extract_phrases
        docs = load_spacy(directory, task).pipe(unique_texts, batch_size=256)
        return [list(extract(doc)) for doc in track_progress(docs, f"Finding {task}", total=len(unique_texts))]

    key = compute_digest([ANALYSIS_VERSION, get_spacy_model_version(directory), unique_texts])
    return dict(zip(unique_texts, load_or_compute(f"{task}-{key}", run_pipeline), strict=True))


def is_name(text: str, label: str) -> bool:
    """Return False for quantities without digits, such as "one" and "today", which spaCy labels as entities."""
    return label not in _QUANTITIES or any(map(str.isdigit, text))


def _extract_entities(doc: Any) -> Iterator[TypedSpan]:
    for entity in doc.ents:
        if not is_name(entity.text, entity.label_):
            continue
        if entity.label_ in _QUANTITIES:  # the shape separates a year from "3 weeks"
            shape = " ".join(token.shape_ if token.like_num else "x" for token in entity)
            yield entity.start_char, entity.end_char, f"{entity.label_} {shape}"
        elif not entity.text.islower():
            name = entity[:-1] if len(entity) > 1 and entity[-1].text in ("'s", "’s") else entity
            name = name[1:] if len(name) > 1 and name[0].text == "the" else name
            # Single words get their own kind: spaCy often labels a fragment of a title as PERSON.
            yield name.start_char, name.end_char, f"{entity.label_} {min(len(name), 2)}"


def _extract_phrases(doc: Any) -> Iterator[TypedSpan]:
    """Yield phrases with kinds narrow enough that swapping within a kind keeps the sentence grammatical."""
    for chunk in doc.noun_chunks if doc.vocab.get_noun_chunks else ():
        root = chunk.root
        # The head of "a lot of hits" or "Lord of the Tides" is not a complete phrase.
        is_complete = root.dep_ != "ROOT" and doc[chunk.end : chunk.end + 1].text != "of"
        if (
            is_complete
            and root.pos_ in ("NOUN", "PROPN")
            and not any(t.tag_.startswith("W") or t.is_quote for t in chunk)
        ):
            role = root.head.lower_ if root.dep_ == "pobj" else root.dep_
            yield chunk.start_char, chunk.end_char, f"noun {root.tag_} {role} {chunk[0].pos_ == 'DET'}"
    for token in doc:
        if token.is_stop or not token.is_alpha or not (token.is_lower or token.is_sent_start):
            continue
        end = token.idx + len(token)
        if token.pos_ == "VERB":
            complements = sorted({c.dep_ for c in token.rights} & _COMPLEMENTS)
            following = doc[token.i + 1 : token.i + 2]
            marker = following.text.lower() if following and following[0].pos_ in ("ADP", "PRON", "PART") else ""
            yield token.idx, end, f"verb {token.tag_} {complements} {marker}"
        elif token.pos_ in ("ADJ", "ADV"):
            # Preserve agreement with a preceding "a" or "an".
            sound = "vowel" if token.lower_[0] in "aeiou" else "consonant"
            yield token.idx, end, f"{token.pos_} {token.tag_} {token.dep_} {sound}"
