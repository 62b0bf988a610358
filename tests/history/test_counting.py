import base64
import struct
import textwrap
from pathlib import Path

import pytest

from proxy.agents import conventions_for
from proxy.history.tokens import Tokenizer, VocabularyMissing, estimate_tokens
from proxy.wire.content import media
from tests.support.histories import agent_run, user

CHINESE = (
    "我们先阅读了配置文件，发现数据库连接的超时时间设置得太短。随后修改了重试逻辑，并为每一种错误补充了测试。"
    "用户要求不要改动旧的接口，所以新的功能放在单独的模块里。下一步是检查日志，确认没有遗漏的记录。\n"
)
SAMPLES = {
    "code": Path(textwrap.__file__).read_text(),
    "prose": (Path(__file__).parents[2] / "LICENSE").read_text().partition("THE SOFTWARE IS")[0],
    "chinese": CHINESE * 900,
    "chinese, not fitted on": "城市图书馆下个月起延长开放时间，读者可以在网上预约座位，"
    "也可以把借来的书还到任何一个分馆。"
    "馆长表示，希望更多的年轻人走进来，安静地读完一本书，再和朋友聊聊自己的想法。",
}


@pytest.fixture
def tokenizer(vocabulary, tmp_path):
    (loaded := Tokenizer()).load(tmp_path, download=False)
    return loaded


@pytest.mark.parametrize("kind", SAMPLES)
def test_the_estimate_is_within_15_percent(tokenizer, kind):
    assert estimate_tokens(SAMPLES[kind]) == pytest.approx(tokenizer.count(SAMPLES[kind]), rel=0.15)


def test_counting_in_pieces_agrees_with_tiktoken(tokenizer):
    import tiktoken

    whole = len(tiktoken.get_encoding("o200k_base").encode_ordinary(SAMPLES["code"]))
    assert tokenizer.count(SAMPLES["code"]) == pytest.approx(whole, abs=5)


def test_special_tokens_and_lone_surrogates_are_ordinary_text(tokenizer):
    assert tokenizer.count("<|endoftext|>") == 7
    assert tokenizer.count("\ud800") == 1


@pytest.mark.parametrize("char", " =")
def test_a_million_of_one_character_is_counted(tokenizer, char):
    assert 5000 < tokenizer.count(char * 10**6) < 20_000


def test_60000_tokens_of_chinese_count_as_such_without_the_vocabulary():
    assert Tokenizer().count(SAMPLES["chinese"]) == pytest.approx(60_000, rel=0.2)


def test_a_damaged_vocabulary_is_not_fetched_again_when_that_is_forbidden(tmp_path):
    (tmp_path / "tiktoken").mkdir()
    (tmp_path / "tiktoken" / "fb374d419588a4632f3f557e76b4b70aebbca790").write_text("damaged")
    with pytest.raises(VocabularyMissing, match="download_vocabulary is off"):
        Tokenizer().load(tmp_path, download=False)


async def test_without_the_vocabulary_pleat_estimates_and_says_so(start_proxy):
    proxy = await start_proxy()
    assert (await proxy.health())["tokenizer"] == "estimate"
    assert proxy.logged("token counts are estimates")
    assert int((await proxy.chat(agent_run(1))).headers["x-pleat-tokens-original"]) > 300


async def test_with_the_vocabulary_a_request_counts_as_openai_does(vocabulary, start_proxy):
    proxy = await start_proxy()
    assert (await proxy.health())["tokenizer"] == "o200k_base"
    assert (await proxy.chat([user("hello")])).headers["x-pleat-tokens-original"] == "8"


@pytest.mark.parametrize(
    ("head", "tokens"),
    [
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", 2048, 4096), 1105),
        (b"\xff\xd8\xff\xe0\0\4ab\xff\xc0\0\x11\x08" + struct.pack(">HH", 300, 500), 255),
        (b"GIF89a" + struct.pack("<HH", 1024, 1024), 765),
        (b"no image", 765),
    ],
)
def test_an_image_counts_by_its_pixels(head, tokens):
    url = "data:image/png;base64," + base64.b64encode(head + bytes(2 * 2**20)).decode()
    assert media({"type": "image_url", "image_url": {"url": url}}).tokens == tokens
    assert media({"type": "input_image", "image_url": url, "detail": "low"}).tokens == 85


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<returncode>1</returncode>\n<output>", True),
        ("[read_file for 'a.py'] Result:\nimport os", True),
        ("Observation: 42", True),
        (">>> custom output", True),
        ("[ask_followup_question for 'Which?'] Result:\n<answer>The second</answer>", False),
        ("Why is <returncode> 1?", False),
    ],
)
def test_observations_are_told_from_the_users_words(text, expected):
    assert conventions_for(None, (), ("^>>> ",)).opens_as_output(text) is expected
