"""Messages as Bedrock and Vertex serve it, with the model in the path.

Both keep the name `messages`: their histories, transcripts and rows are those of that format.
"""

import re
from collections.abc import Mapping
from typing import ClassVar
from urllib.parse import quote, unquote

from proxy.jsonio import JsonObject
from proxy.wire.base import PathInfo, RequestData
from proxy.wire.formats.messages import ANTHROPIC, Messages
from proxy.wire.framing import EVENT_STREAM
from proxy.wire.reply import Reply
from proxy.wire.vendor import Vendor, vertex_origin

AWS = Vendor(
    name="bedrock",
    key_header="authorization",
    key_variable="AWS_BEARER_TOKEN_BEDROCK",
    url_variable="ANTHROPIC_BEDROCK_BASE_URL",
    version="",
    models_path="",
    probe_model="anthropic.none",
    url_setting="bedrock_upstream",
    key_setting="bedrock_key_env",
    resells=ANTHROPIC,
    own_paths=re.compile(
        r"/model/.+/(?:invoke|converse)|/(?:inference-profiles|foundation-models|async-invoke)"
    ),
    model_prefixes=(
        "arn:aws",
        *(f"{area}anthropic." for area in ("", "global.", "us.", "us-gov.", "eu.", "apac.", "jp.", "au.")),
    ),
)
GOOGLE_CLOUD = Vendor(
    name="vertex",
    key_header="authorization",
    url_variable="ANTHROPIC_VERTEX_BASE_URL",
    default_url="https://aiplatform.googleapis.com/v1",
    regional_url=lambda path: f"{vertex_origin(path)}/v1",
    models_path="",
    probe_model="none",
    url_setting="vertex_upstream",
    resells=ANTHROPIC,
)
# An ARN has a slash, which not every client encodes. It may name no model at all.
_BEDROCK_CALL = re.compile(r"/model/(.+)/(invoke|invoke-with-response-stream|count-tokens)/?$")
_BEDROCK_MODEL = re.compile(r"(?<=/model/)[^?]+(?=/(?:invoke|converse)[\w-]*/?(?:\?|$))")
_MAY_BE_CLAUDE = re.compile("anthropic|claude|^arn", re.IGNORECASE)
_VERTEX_CALL = re.compile(r"/publishers/anthropic/models/([^/:]+):(rawPredict|streamRawPredict)/?$")
_VERTEX_MODEL = re.compile(r"(?<=/publishers/anthropic/models/)[^/:]+")
_VERTEX_COUNTER = "count-tokens"


class _OnCloud(Messages):
    api_version: ClassVar[str]

    def resembles_call_path(self, path: str) -> bool:
        return self.match_path(path) is not None

    def read_options(self, request: RequestData, path: PathInfo) -> tuple[str, bool, int]:
        model, stream, limit = super().read_options(request, path)
        return path.model or model, path.stream or stream, limit

    def plain_request(
        self, model: str, prompt: str, reply_tokens: int, like: RequestData | None
    ) -> JsonObject:
        body = super().plain_request(model, prompt, reply_tokens, like)
        del body["model"]
        return {"anthropic_version": self.api_version} | body


class Bedrock(_OnCloud):
    vendor = AWS
    api_version = "bedrock-2023-05-31"
    framing = EVENT_STREAM
    # The first is how `{"type":"message_stop` starts in base64.
    last_event = re.compile(rb"eyJ0eXBlIjoibWVzc2FnZV9zdG9w|:exception-type|:error-code")

    def match_path(self, path: str) -> PathInfo | None:
        found = _BEDROCK_CALL.search(path)
        if not found or not _MAY_BE_CLAUDE.search(found[1]):
            return None
        model, verb = unquote(found[1]), found[2]
        return PathInfo(counts_tokens=verb == "count-tokens", model=model, stream=verb.endswith("stream"))

    def model_in_path(self, path: str) -> str:
        found = _BEDROCK_MODEL.search(path)
        return unquote(found[0]) if found else ""

    def call_path(self, model: str) -> str:
        return f"/model/{quote(model, safe=':')}/invoke"

    def url_for_model(self, url: str, model: str) -> str:
        return _BEDROCK_MODEL.sub(quote(model, safe=":"), url)

    def why_left_alone(self, request: RequestData) -> str:
        return (
            super().why_left_alone(request) if request.field("anthropic_version") else "it is not for Claude"
        )

    def read_reply(self, whole: JsonObject) -> Reply:
        reply = super().read_reply(whole)
        if reply.usage and not reply.usage.input_tokens:
            reply.usage = None  # another maker's model, behind an ARN
        return reply

    def keep_alive(self, client_headers: Mapping[str, str]) -> bytes:
        return b""

    def error_body(self, status: int, code: str, message: str) -> JsonObject:
        """AWS's SDKs read `message`, and Anthropic's read `error`."""
        return super().error_body(status, code, message) | {"message": message}


class Vertex(_OnCloud):
    vendor = GOOGLE_CLOUD
    api_version = "vertex-2023-10-16"

    def match_path(self, path: str) -> PathInfo | None:
        if not (found := _VERTEX_CALL.search(path)):
            return None
        if found[1] == _VERTEX_COUNTER:
            return PathInfo(counts_tokens=True)
        return PathInfo(model=unquote(found[1]), stream=found[2] == "streamRawPredict")

    def call_path(self, model: str) -> str:
        """Only a client's own path names its project, so this one serves for no more than a probe."""
        return f"/projects/-/locations/global/publishers/anthropic/models/{quote(model)}:rawPredict"

    def url_for_model(self, url: str, model: str) -> str:
        return _VERTEX_MODEL.sub(quote(model, safe="@"), url)


BEDROCK, VERTEX = Bedrock(), Vertex()
