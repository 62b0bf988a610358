"""Which entry of the price list a model's name leads to."""

import pytest

from proxy.upstream.catalogue import Catalogue, nearest_relative

LOOPBACK = "http://127.0.0.1:4000/v1"
LISTED = [
    *("claude-2", "claude-3-opus-latest", "claude-opus-4-1", "claude-opus-5-5", "claude-haiku-4-5"),
    *("gpt-4o", "gpt-5.4-mini", "gpt-5.5", "gpt-6-sol", "gpt-6.2-sol", "gpt-6.3-astra", "gpt-image-9"),
    *("gemini-2.5-flash", "gemini-3.1-pro-preview", "gemini-3.5-flash-lite", "gemini-4-live", "o4-mini"),
]


@pytest.fixture(scope="module")
def catalogue(tmp_path_factory):
    (loaded := Catalogue(tmp_path_factory.mktemp("prices"))).load()
    return loaded


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("claude-opus-5-6", "claude-opus-5-5"),
        ("claude-opus-5-6[1m]", "claude-opus-5-5"),
        ("claude-opus-4-9-20270101", "claude-opus-4-1"),
        ("claude-opus-6@20270101", "claude-opus-5-5"),
        ("us.anthropic.claude-haiku-7-20270101-v1:0", "claude-haiku-4-5"),
        ("anthropic/claude-opus-5.10", "claude-opus-5-5"),
        ("claude-lyric-6", "claude-opus-5-5"),
        ("gpt-6.4-sol-2027-01-15", "gpt-6.2-sol"),
        ("gpt-7-mini", "gpt-5.4-mini"),
        ("gpt-10-nova", "gpt-6.3-astra"),
        ("gpt-image-10", "gpt-image-9"),
        ("o5-mini", "o4-mini"),
        ("models/gemini-5-pro", "gemini-3.1-pro-preview"),
        ("gemini-5-flash", "gemini-2.5-flash"),
        ("gemini-5-ultra", "gemini-3.5-flash-lite"),
        ("gpt-7-tts", None),
        ("claude-of-mine", None),
        ("made-up-2", None),
        ("4", None),
    ],
)
def test_the_nearest_of_a_family(name, nearest):
    assert nearest_relative(name, LISTED, same_line=False) == nearest


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("claude-opus-99", "claude-opus"),
        ("gpt-99-mini", "-mini"),
        ("gemini-99-pro", "-pro"),
        ("grok-99", "grok-"),
        ("text-embedding-99-large", "-large"),
    ],
)
def test_a_new_model_has_no_entry_but_a_stand_in(catalogue, name, family):
    assert catalogue.find(name, LOOPBACK) is None
    assert family in catalogue.stand_in(name, LOOPBACK).model.id


@pytest.mark.parametrize(
    ("name", "url"),
    [
        ("deepseek-r1:8b", LOOPBACK),
        ("deepseek-r1:latest", "http://gpu.example.com/v1"),
        ("deepseek-r1", "http://localhost:11434/v1"),
        ("deepseek-r1-distill-qwen-7b", LOOPBACK),
        ("DeepSeek-R1-0528-Q4_K_M.gguf", LOOPBACK),
        ("gpt-oss:20b", LOOPBACK),
        ("openai/gpt-oss-20b", "http://localhost:1234/v1"),
        ("mistral-small9.2:24b", LOOPBACK),
        ("mistral-9-7b-instruct", LOOPBACK),
    ],
)
def test_a_model_of_ones_own_has_neither(catalogue, name, url):
    assert catalogue.find(name, url) is catalogue.stand_in(name, url) is None
    assert catalogue.find(name, url, price_as="deepseek-reasoner")


@pytest.mark.parametrize(
    ("name", "url"),
    [
        ("deepseek-reasoner", LOOPBACK),
        ("claude-sonnet-4-6", LOOPBACK),
        ("openai/gpt-4o-mini", LOOPBACK),
        ("groq/llama-3.3-70b-versatile", LOOPBACK),
        ("llama-3.3-70b-versatile", "https://api.groq.com/openai/v1"),
    ],
)
def test_a_hosted_model_is_listed_even_behind_a_gateway(catalogue, name, url):
    assert catalogue.find(name, url) and not catalogue.stand_in(name, url)
