import os
import random

import pytest

from proxy.compaction.search import Corpus, Passage, find_passages, passages_of, split_passages
from proxy.compactor.documents import Documents
from proxy.store import open_store
from tests.support.histories import assistant, system, user
from tests.support.planted import FACTS
from tests.support.turns import Run

# Small talk that shares many words with the questions, so that a search has something to get wrong.
_SMALL_TALK = """
    we talked about the day and how long the city takes to cross, which food to bring, what colour suits
    the room, a book to read, the time of the next train, the name of a person at work, an animal in the
    park, a card for the children, how warm it gets at that hour, and a part to repair or return or keep
"""


def small_talk(seed, sentences=8):
    draw, words = random.Random(seed), _SMALL_TALK.replace(",", "").split()
    return " ".join(" ".join(draw.choices(words, k=12)).capitalize() + "." for _ in range(sentences))


def search(question, run, *, visible="", documents=(), limit=3, min_score=0.3):
    corpora = [Corpus(documents), Corpus(passages_of(run.turns, 200))]
    return find_passages(question, corpora, visible=visible, limit=limit, min_score=min_score)


@pytest.fixture(scope="module")
def dialogue():
    run = Run("Hello.")
    for at, (fact, _, _) in enumerate(FACTS):
        run.say(f"Ok, I will go on and fix it. {small_talk(at)}", f"{small_talk(-at - 1)} {fact}")
    return run


def test_a_passage_names_its_turn_and_speaker(dialogue):
    best = search(FACTS[4][1], dialogue)[0]
    assert (best.source, FACTS[4][0] in best.text) == ("turn 5, user", True)
    assert 0.3 <= best.score <= 1


@pytest.mark.parametrize(("fact", "question", "answer"), FACTS[-5:])
def test_other_scripts_and_languages(dialogue, fact, question, answer):
    assert answer in search(question, dialogue)[0].text


@pytest.mark.parametrize(
    "message",
    [
        "ok, go on",
        "Thanks!",
        "fix it",
        "好的，继续",
        "はい、続けてください",
        "",
        "?!",
        "\ud800",
        "Explain quantum tunnelling.",
    ],
)
def test_a_message_that_refers_to_nothing_recalls_nothing(dialogue, message):
    assert search(message, dialogue) == []


def test_each_of_two_questions_gets_its_answer(dialogue):
    found = " ".join(passage.text for passage in search(f"{FACTS[7][1]} Also: {FACTS[13][1]}", dialogue))
    assert "sage" in found
    assert "pier eleven" in found


def test_what_the_model_sees_anyway_is_not_attached(dialogue):
    (passage,) = search(FACTS[4][1], dialogue, limit=1)
    assert passage not in search(FACTS[4][1], dialogue, visible=f"before {passage.text} after")


def test_a_correction_comes_before_what_it_corrects_and_a_question_last():
    run = Run().say("Yes?", "The gate code is 1111.").say("Ok.", "The gate code is 2222.")
    found = search("What is the gate code?", run.say("Ok.", "What is the gate code?"))
    assert [passage.source for passage in found] == ["turn 2, user", "turn 1, user", "turn 3, user"]


def test_tool_output_is_labelled_as_such():
    run = Run().call("bash", "migration 0042 dropped the vouchers table", command="make migrate")
    run.observe("```bash\nls\n```", "<output>coupons.csv</output>")
    assert search("Which migration removed vouchers?", run)[0].source == "turn 1, output of bash"
    assert search("Where is coupons.csv?", run)[0].source == "turn 2, output of a command"


@pytest.mark.parametrize("text", ["word " * 2000, "字" * 3000, "line\n" * 900, "x" * 5000])
def test_passages_lose_nothing_and_keep_to_their_length(text):
    pieces = list(split_passages(text, 50))
    assert "".join("".join(pieces).split()) == "".join(text.split())
    assert max(len(piece.encode()) for piece in pieces) <= 200


def test_documents_are_searched_and_their_changes_noticed(tmp_path):
    (tmp_path / "ops").mkdir()
    (tmp_path / "ops" / "rota.md").write_text("The pager rota changes on Mondays.", encoding="utf-16")
    documents = Documents(tmp_path, 200)
    (found,) = search("When does the pager rota change?", Run(), documents=documents.corpus().passages)
    assert (found.source, found.text) == ("ops/rota.md", "The pager rota changes on Mondays.")
    (tmp_path / "ops" / "rota.md").write_text("It is Fridays now.")
    assert documents.corpus().passages == [Passage("ops/rota.md", "It is Fridays now.")]
    (tmp_path / "ops" / "rota.md").unlink()
    assert documents.corpus().passages == []


def test_only_plain_text_files_inside_the_folder_are_read(tmp_path):
    folder, outside = tmp_path / "notes", tmp_path / "outside"
    for path in folder / "good.txt", folder / ".hidden" / "a.txt", folder / "a.key", outside / "private.txt":
        path.parent.mkdir(exist_ok=True)
        path.write_text("text")
    (folder / "link.txt").symlink_to(outside / "private.txt")
    (folder / "linked").symlink_to(outside)
    (folder / "binary.txt").write_bytes(b"ab\xff\xfe\xfd")
    (folder / "huge.txt").write_bytes(b"x" * (2**20 + 1))
    os.mkfifo(folder / "pipe.txt")
    assert [passage.source for passage in Documents(folder, 200).corpus().passages] == ["good.txt"]
    assert Documents(tmp_path / "missing", 200).corpus().passages == []


@pytest.mark.parametrize(
    ("passages", "answered"), [(3, range(45, 51)), (0, range(25))], ids=["recall", "without"]
)
async def test_planted_facts_are_forwarded_when_asked_about(start_proxy, provider, passages, answered):
    proxy = await start_proxy(threshold="8k", recall_passages=passages)
    history = [system(), user("Let us chat.")]

    async def exchange(reply, message):
        history.extend([assistant(reply), user(message)])
        assert (await proxy.chat(history)).status == 200
        return provider.calls[-1].prompt.text

    for at, (fact, _, _) in enumerate(FACTS):
        await exchange(small_talk(at, 3), f"{small_talk(100 + at, 4)} {fact} {small_talk(200 + at, 4)}")
    for at in range(25):
        await exchange(small_talk(300 + at, 25), small_talk(400 + at, 25))
    assert len([made for made in proxy.checkpoints() if made.method != "recall"]) >= 4
    shown = [fact in await exchange("I see.", question) for fact, question, _ in FACTS]
    assert sum(shown) in answered
    with open_store(proxy.settings) as store:
        stored = [store.checkpoint(made.id) for made in proxy.checkpoints() if made.method == "recall"]
    # Only one that comes with a compaction can have to repeat the message that it is added to.
    assert sum(len(made.layout) + len(made.digest) > 4000 for made in stored) <= len(stored) // 4


@pytest.mark.parametrize("word", ["私钥", "教室"])
def test_a_word_with_a_common_character_is_found(word):
    run = Run().say("好。", f"{word}在三楼的柜子里面。").say("好。", "今天天气不错。")
    assert search(f"{word}在哪里？", run)[0].source == "turn 1, user"


def test_a_passage_is_found_by_the_heading_of_its_section():
    run = Run()
    for number, (place, keeper) in enumerate(
        [("Orchard clinic", "Whitlock"), ("Harbour studio", "Lindgren")]
    ):
        paragraphs = [f"# The {place}", small_talk(number, 20), f"A spare key is kept by {keeper}."]
        run.call("read_file", "\n\n".join([*paragraphs, small_talk(9)]), path=f"notes/{number}.md")
    best = search("Who has the spare key at the Orchard clinic?", run)[0]
    assert best.text.startswith("# The Orchard clinic\n")
    assert "Whitlock" in best.text


def test_what_an_edit_replaced_is_not_recalled_as_part_of_it():
    old, new = "The refund window is thirty days.", "The refund window is sixty days."
    run = Run().call("Edit", "Updated.", file_path="policy.md", old_string=old, new_string=new)
    (found,) = search("How long is the refund window?", run)
    assert (found.source, found.text) == ("turn 1, written to policy.md", new)


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ("मेरी बिल्ली का नाम क्या है?", "मोती"),
        ("दादी किस गाँव में रहती हैं?", "सोनपुर"),
        ("चाबी कहाँ रखी है?", "गमले"),
        ("నా కుక్క పేరు ఏమిటి?", "రాజు"),
    ],
)
def test_words_with_vowel_signs_are_whole(question, answer):
    run = Run("नमस्ते")
    for fact in (
        "मेरी बिल्ली का नाम मोती है।",
        "दादी सोनपुर गाँव में रहती हैं।",
        "चाबी गमले के नीचे रखी है।",
        "నా కుక్క పేరు రాజు.",
        *(f"आज {n} बजे बाज़ार में बहुत भीड़ थी और हम देर से घर लौटे।" for n in range(20)),
    ):
        run.say("ठीक है।", fact)
    assert answer in search(question, run)[0].text
