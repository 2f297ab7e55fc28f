"""The demo's dialogues: model-written sentence patterns, filled with invented names.

No work, person or place here is real. Each split has works of its own, so a right answer has to be read
from the knowledge.
"""

import random
from collections.abc import Callable, Iterator
from itertools import product

from negaposi_recipe.data.readers.record import RawRow

DIALOGUE_COUNTS = {"train": 160, "valid": 12, "test": 20}
PAIR_DIALOGUE_COUNTS = {"train": 144, "valid": 12, "test": 40}
ADJECTIVES = "Amber Hollow Salted Paper Crooked Velvet Ninth Drowsy Copper Borrowed Woollen Tidal Patient Tin"
NOUNS = "Ferry Almanac Beekeeper Staircase Kettle Cartographer Turnip Lighthouse Tollgate Otter Ledger Barge Heron Loom"
GIVEN_NAMES = "Odile Tobren Marisa Ansel Ketta Ruvan Ilsa Dorran Petra Yorin Lenna Casper"
SURNAMES = "Varnock Quillby Ostrander-Pike Fennimark Dravecott Halloweth Brindlow Sarkany-Holt Tessick Morrowby"
TOWNS = "Pellmouth Arkenby Vostrel Duncarrow Ilmsted Corvale Tarnwick Osmery Brellin Wexmarsh"
GENRES = "mystery comedy thriller romance western fantasy satire tragedy"

# relation: (questions, answers)
PATTERNS = {
    "written_by": (
        [
            "Who wrote {work}?",
            "Do you know who the author of {work} is?",
            "I just finished {work}. Who is it by?",
        ],
        ["{work} was written by {fact}.", "That one is by {fact}. Have you read it?", "{fact} wrote it."],
    ),
    "directed_by": (
        ["Who directed the film of {work}?", "I saw {work} last night. Who made it?"],
        ["It was directed by {fact}.", "{fact} directed {work}. I liked it a lot."],
    ),
    "release_year": (
        ["When did {work} come out?", "How old is {work}?", "What year is {work} from?"],
        ["It came out in {fact}.", "{work} is from {fact}, and it has aged well."],
    ),
    "set_in": (
        ["Where does {work} take place?", "Where is {work} set?"],
        ["The story is set in {fact}.", "It takes place in {fact}, a small town by the sea."],
    ),
    "has_genre": (
        ["What kind of story is {work}?", "Would I like {work}? What is it?"],
        ["It is a {fact}. I think you would enjoy it.", "{work} is a {fact}."],
    ),
}
THANKS = ["Thanks, that helps.", "Great, I will look for it.", "Good to know, thank you!"]
FAREWELLS = ["You are welcome. Enjoy it!", "My pleasure. Let me know what you think."]
GUESSES = ["I heard {fact}.", "A friend said {fact}.", "My guess is {fact}."]
RowGenerator = Callable[[str, random.Random], Iterator[dict[str, object]]]


def build_splits() -> dict[str, list[RawRow]]:
    """Return dialogues with good replies only."""
    return _generate_splits(_generate_dialogue, DIALOGUE_COUNTS)


def build_pair_splits() -> dict[str, list[RawRow]]:
    """Return pairs in which the bad reply repeats the user's wrong guess instead of the fact in the knowledge."""
    return _generate_splits(_generate_pairs, PAIR_DIALOGUE_COUNTS)


def _generate_splits(generate_rows: RowGenerator, counts: dict[str, int]) -> dict[str, list[RawRow]]:
    rng = random.Random(0)
    works = [f"The {adjective} {noun}" for adjective, noun in product(ADJECTIVES.split(), NOUNS.split())]
    rng.shuffle(works)
    return {
        split: [(f"demo, {split}", row) for _ in range(count) for row in generate_rows(works.pop(), rng)]
        for split, count in counts.items()
    }


def _sample_facts(rng: random.Random) -> dict[str, str]:
    def sample_name() -> str:
        return f"{rng.choice(GIVEN_NAMES.split())} {rng.choice(SURNAMES.split())}"

    return {
        "written_by": sample_name(),
        "directed_by": sample_name(),
        "release_year": str(rng.randrange(1950, 2020)),
        "set_in": rng.choice(TOWNS.split()),
        "has_genre": rng.choice(GENRES.split()),
    }


def _generate_pairs(work: str, rng: random.Random) -> Iterator[dict[str, object]]:
    facts, guesses = _sample_facts(rng), _sample_facts(rng)
    for relation in rng.sample([relation for relation in facts if facts[relation] != guesses[relation]], 2):
        (question, answer), guess = map(rng.choice, PATTERNS[relation]), guesses[relation]
        yield {
            "dialogue_id": work,
            "history": f"{question.format(work=work)} {rng.choice(GUESSES).format(fact=guess)}",
            "knowledge": [[work, relation, facts[relation]]],
            "chosen": answer.format(work=work, fact=facts[relation]),
            "rejected": answer.format(work=work, fact=f"[[{guess}]]"),
        }


def _generate_dialogue(work: str, rng: random.Random) -> Iterator[dict[str, object]]:
    facts = _sample_facts(rng)
    history: list[str] = []
    for relation in rng.sample(list(facts), 2):
        question, answer = (rng.choice(p).format(work=work, fact=facts[relation]) for p in PATTERNS[relation])
        knowledge = [[work, relation, facts[relation]]]
        yield {
            "dialogue_id": work,
            "history": [*history, question],
            "knowledge": knowledge,
            "response": answer,
        }
        history += [question, answer]
    if rng.random() < 0.3:
        yield {
            "dialogue_id": work,
            "history": [*history, rng.choice(THANKS)],
            "response": rng.choice(FAREWELLS),
        }
