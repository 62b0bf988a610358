"""Where the routes of Gemini, Bedrock and Vertex go. Nothing is sent."""

import pytest

from proxy.compactor.endpoints import EndpointResolver
from proxy.settings import Settings
from proxy.upstream.routing import BadRoute, Router, parse_route
from proxy.upstream.target import client_target

GEMINI = "/v1beta/models/m:generateContent"
BEDROCK = "/model/anthropic.m/invoke"
VERTEX = "/v1/projects/p/locations/{}/publishers/anthropic/models/m:rawPredict"
GEMINI_ON_VERTEX = "/v1beta1/projects/p/locations/{}/publishers/google/models/m:generateContent"
GOOGLE = "https://generativelanguage.googleapis.com"
OWN, OTHER = "http://localhost:1", "http://localhost:2"


def url_of(path, **settings):
    route = parse_route(path)
    upstream, _ = Router(Settings(**settings), {}).choose(route, route.info.model, {})
    return client_target(upstream, route, "", {}, with_credential=True).url


@pytest.mark.parametrize(
    ("path", "settings", "origin"),
    [
        (GEMINI, {}, GOOGLE),
        ("/v1/models/m:countTokens", {}, GOOGLE),
        ("/upload/v1beta/files", {}, GOOGLE),
        (GEMINI, {"upstream": f"{OWN}/v1"}, OWN),
        (GEMINI, {"upstream": f"{OTHER}/v1", "gemini_upstream": OWN}, OWN),
        (GEMINI, {"gemini_upstream": f"{OWN}/v1beta/"}, OWN),
        (GEMINI_ON_VERTEX.format("global"), {}, "https://aiplatform.googleapis.com"),
        (GEMINI_ON_VERTEX.format("europe-west4"), {}, "https://europe-west4-aiplatform.googleapis.com"),
        (GEMINI_ON_VERTEX.format("europe-west4"), {"gemini_upstream": OWN}, OWN),
        (VERTEX.format("eu"), {}, "https://aiplatform.eu.rep.googleapis.com"),
        (VERTEX.format("example.org%2F"), {}, "https://aiplatform.googleapis.com"),
        (VERTEX.format("eu"), {"upstream": f"{OWN}/v1"}, OWN),
        (VERTEX.format("eu"), {"anthropic_upstream": OWN}, OWN),
        (VERTEX.format("eu"), {"anthropic_upstream": OTHER, "vertex_upstream": OWN}, OWN),
        (BEDROCK, {"upstream": f"{OTHER}/v1", "anthropic_upstream": OWN}, OWN),
        (BEDROCK, {"upstream": OWN, "anthropic_upstream": "https://api.anthropic.com"}, OWN),
        ("/inference-profiles", {"upstream": f"{OTHER}/v1", "bedrock_upstream": OWN}, OWN),
    ],
)
def test_a_path_arrives_whole_at_its_vendors_upstream(path, settings, origin):
    assert url_of(path, **settings) == origin + path


def test_no_region_of_bedrock_is_guessed():
    with pytest.raises(BadRoute, match="set bedrock_upstream"):
        url_of(BEDROCK)


@pytest.mark.parametrize(
    ("model", "settings", "keys", "url", "headers"),
    [
        (
            "gemini-9",
            {},
            ["GEMINI_API_KEY"],
            f"{GOOGLE}/v1beta/models/gemini-9:generateContent",
            {"x-goog-api-key": "GEMINI_API_KEY"},
        ),
        (
            "gemini-9",
            {"upstream": f"{OWN}/v1beta/openai"},
            ["GEMINI_API_KEY", "OPENAI_API_KEY"],
            f"{OWN}/v1beta/openai/chat/completions",
            {"authorization": "Bearer OPENAI_API_KEY"},
        ),
        (
            "us.anthropic.m",
            {"bedrock_upstream": OWN},
            ["AWS_BEARER_TOKEN_BEDROCK", "ANTHROPIC_API_KEY"],
            f"{OWN}/model/us.anthropic.m/invoke",
            {"authorization": "Bearer AWS_BEARER_TOKEN_BEDROCK"},
        ),
    ],
)
def test_a_command_calls_a_model_with_its_vendors_key(model, settings, keys, url, headers):
    target = EndpointResolver(Settings(**settings), {name: name for name in keys}).for_model(model).target
    assert (target.url, dict(target.headers)) == (url, headers)
