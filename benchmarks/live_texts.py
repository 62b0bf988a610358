"""The made-up files that the live tasks are about: notes of site visits, and Python modules."""

import random
from dataclasses import dataclass

_STREETS = ("Alder", "Bridge", "Canal", "Dover", "Elm", "Ferry", "Grove", "Harbour")
_STREETS += ("Ivy", "Juniper", "King", "Linden", "Market", "North", "Orchard", "Park")
_BUILDINGS = ("bakery", "library", "clinic", "school", "theatre", "hostel", "laundry", "museum")
_BUILDINGS += ("chapel", "garage", "studio", "nursery", "gym", "cafe", "depot", "surgery")
_FIRST_NAMES = ("Marta", "Owen", "Priya", "Jonas", "Aiko", "Tomas", "Leila", "Colin", "Nadia", "Victor")
_SURNAMES = ("Okafor", "Lindgren", "Moreau", "Tanaka", "Brennan", "Kovacs", "Haddad", "Whitlock", "Ferreira")
_SURNAMES += ("Novak", "Ashby", "Duarte", "Keller", "Rahman", "Sorensen", "Vance", "Yilmaz", "Castell")

# A sentence of a note, and how the user asks for the value in it.
_FACTS = (
    ("The side door has a keypad now, and its code is {number}.", "the door code"),
    (
        "A spare key is kept by {person}, who lives across the road.",
        "the name of the person with the spare key",
    ),
    ("The water meter under the stairs read {number} when I looked.", "the water meter reading"),
    ("We were quoted {number} pounds to repair the roof.", "the quote for the roof"),
    ("The boiler was last serviced by {person}, in the spring.", "the name of whoever serviced the boiler"),
    ("It is insured under policy {number}, which runs until next autumn.", "the insurance policy number"),
)
_OBSERVATIONS = (
    "The gutters at the back are full of leaves again and overflow whenever it rains.",
    "Two of the lights in the corridor flicker, though nobody has complained about them yet.",
    "There is a damp patch beside the kitchen window that has not grown since the last visit.",
    "The staff were friendly and had cleared the store room so that I could reach the pipes.",
    "Parking is difficult before ten, so it is better to come by bus or in the afternoon.",
    "The fire extinguishers are all in date, but one has been moved to prop open a door.",
    "Paint is peeling from the front railings, and they should be done before the winter.",
    "A delivery van has knocked the corner of the wall and loosened a few of the bricks.",
    "The carpet on the landing is worn through in one place and someone could trip on it.",
    "The bins are collected on time, although the yard could do with a proper sweep.",
    "One of the upstairs windows sticks, and I could only shut it by leaning on the frame.",
    "The tenants would like a bicycle rack and have offered to pay for part of it.",
    "Pigeons have found a way into the loft, probably through the broken vent at the gable.",
    "The hot tap in the washroom drips steadily and has left a stain on the basin.",
    "The hedge has grown over the path, so that a wheelchair would barely get past it.",
    "I tested the smoke alarms on both floors and changed the battery in one of them.",
)
_OBSERVATIONS_PER_VISIT = 6

_KINDS = ("retail", "trade", "export", "rental", "online", "bulk", "gift", "trial")
_KINDS += ("annual", "urgent", "local", "partner", "student", "repeat", "custom", "sample")
_RECORDS = ("order", "invoice", "parcel", "refund", "booking", "quote", "ticket", "voucher")
_RECORDS += ("deposit", "claim", "contract", "licence", "receipt", "pallet", "account", "basket")

# A function's name, the rest of it, and what the number in it is.
_FUNCTIONS = (
    (
        "{record}_late_fee",
        '(days_late):\n    """The fee in cents for paying late."""\n'
        "    if days_late <= 0:\n        return 0\n    return days_late * {number}",
        "the fee for each day",
    ),
    (
        "{record}_needs_approval",
        '({record}):\n    """Whether a manager has to sign it."""\n'
        "    total = sum(line.amount for line in {record}.lines)\n    return total > {number}",
        "the total above which it needs approval",
    ),
    (
        "{record}_has_expired",
        '({record}, today):\n    """Whether it is too old to be changed."""\n'
        "    age = today - {record}.created_on\n    return age.days > {number}",
        "the number of days",
    ),
    (
        "{record}_title",
        '({record}):\n    """One line for lists and emails."""\n'
        '    words = " ".join({record}.description.split())\n    return words[:{number}]',
        "the greatest length",
    ),
    (
        "{record}_postage",
        '({record}):\n    """The cost in cents of sending the papers."""\n'
        "    if {record}.customer.paperless:\n        return 0\n    return {record}.pages * {number}",
        "the cost of each page",
    ),
)


@dataclass(frozen=True)
class Visit:
    """The note about one place."""

    place: str
    text: str
    facts: dict[str, str]
    """The values in the text, by how the user asks for them. A person's is the surname."""


@dataclass(frozen=True)
class Function:
    """A Python function with one number in it that a user might want changed."""

    name: str
    template: str
    number: int
    meaning: str

    def source(self, number: int | None = None) -> str:
        return self.template.replace("{number}", str(number or self.number))


def visits(rng: random.Random, count: int) -> list[Visit]:
    """Every note holds the same kinds of fact, so the one that is asked for does not stand out."""
    found = []
    for street, building in _pairs(rng, _STREETS, _BUILDINGS, count):
        sentences, facts = rng.sample(_OBSERVATIONS, _OBSERVATIONS_PER_VISIT), {}
        for sentence, asked_as in _FACTS:
            surname, number = rng.choice(_SURNAMES), str(rng.randrange(2100, 9900))
            sentences.append(sentence.format(person=f"{rng.choice(_FIRST_NAMES)} {surname}", number=number))
            facts[asked_as] = surname if "{person}" in sentence else number
        rng.shuffle(sentences)
        paragraphs = [" ".join(sentences[at : at + 4]) for at in range(0, len(sentences), 4)]
        place = f"the {street} Street {building}"
        found.append(Visit(place, "\n\n".join([f"# Visit to {place}", *paragraphs]), facts))
    return found


def function_groups(rng: random.Random, count: int) -> list[tuple[str, list[Function]]]:
    """The functions for each kind of record, beside a name for their module."""
    groups = []
    for kind, record in _pairs(rng, _KINDS, _RECORDS, count):
        functions = []
        for pattern, rest, meaning in rng.sample(_FUNCTIONS, len(_FUNCTIONS)):
            name = pattern.format(record=f"{kind}_{record}")
            template = f"def {name}{rest}".replace("{record}", record)
            functions.append(Function(name, template, rng.randrange(20, 500), meaning))
        groups.append((f"{kind}_{record}s", functions))
    return groups


def _pairs(
    rng: random.Random, firsts: tuple[str, ...], seconds: tuple[str, ...], count: int
) -> list[tuple[str, str]]:
    """Different pairs, in which no word comes again before all have been used."""
    left, right, size = rng.sample(firsts, len(firsts)), rng.sample(seconds, len(seconds)), len(firsts)
    return [(left[at % size], right[(at + at // size) % size]) for at in range(count)]
