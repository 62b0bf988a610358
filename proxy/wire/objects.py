"""What a request does at a provider: call a model, or make or use an object that the provider keeps."""

import re

from proxy import jsonio
from proxy.jsonio import as_object, as_text

_BASE = r"(?:/openai(?:/deployments/[^/]+)?|/anthropic|/api|/upload|/download)?(?:/v\d[a-z\d]*)?"
_ON_VERTEX = r"(?:/projects/[^/]+/locations/[^/]+)?(?:/publishers/[^/]+)?"
_MODEL_CALL = re.compile(
    rf"POST {_BASE}(?:/openai)?/(?:chat/completions|completions|embeddings|moderations|rerank|(?:de)?tokenize"
    r"|images/\w+|audio/(?:speech|transcriptions|translations)|chat|generate|embed)"
    rf"|POST {_BASE}{_ON_VERTEX}/models/[^/]+:\w+"
    r"|POST /model/.+/(?:invoke|converse|count-tokens)[\w-]*"
    rf"|(?:GET|HEAD) {_BASE}(?:/openai)?/models(?:/.+)?"
)
_OBJECT = re.compile(
    rf"{_BASE}/(?:files|uploads|responses|conversations|(?:messages/)?batches|vector_stores|containers"
    r"|videos|threads|assistants|cachedContents|interactions)(?:/(?P<id>[^/:]+)(?:[/:].*)?)?"
)
_MAKING_ACTION = re.compile(r"/uploads/[^/]+/complete/?$|/remix/?$|:(?:batchGenerateContent|asyncBatch\w+)$")
_BATCH = re.compile(r"/batches/[^/]+/?$")
_REFERENCE = re.compile(
    rb'"(?:(?:input_)?file_ids?|file_?[uU]ri|vector_store_ids|previous_(?:response|message|interaction)_id'
    rb'|conversation|container|assistant_id|cached_?[cC]ontent)"\s*+:\s*+(?:\{\s*+"id"\s*+:\s*+)?'
    rb'("[^"]*+"|\[[^\[\]]*+\])'
)
_STRING = re.compile(rb'"([^"]*+)"')
_ESCAPED_ASCII = re.compile(rb"\\u00(2[dDfF]|3[0-9]|[46][0-9a-fA-F]|[57][0-9aA]|5[fF])")


def is_model_call(method: str, path: str) -> bool:
    """Whether a route that no format claims runs a model, or lists the models."""
    return _MODEL_CALL.fullmatch(f"{method} {path.rstrip('/')}") is not None


def object_in_path(path: str) -> str | None:
    """The id of the object that a path is about. Empty for a collection, and None for any other path."""
    found = _OBJECT.fullmatch(path.rstrip("/"))
    return (found["id"] or "") if found else None


def makes_objects(method: str, path: str) -> bool:
    """Whether the reply on a route can name objects that are new: it makes one, or shows a batch's files."""
    makes_one = method == "POST" and (object_in_path(path) == "" or _MAKING_ACTION.search(path) is not None)
    return makes_one or _BATCH.search(path) is not None


def objects_in_body(body: bytes) -> set[str]:
    """The ids of the objects that a JSON body refers to."""
    plain = _ESCAPED_ASCII.sub(lambda found: bytes.fromhex(found[1].decode()), body)
    values = (value for found in _REFERENCE.findall(plain) for value in _STRING.findall(found))
    return {bare_id(value.decode(errors="replace")) for value in values}


def objects_in_reply(body: bytes) -> list[str]:
    """The ids of the object that a reply shows, and of the files that it has produced."""
    try:
        whole = as_object(jsonio.loads(body))
    except ValueError:
        return []
    # A name is an id only at Google, where there is no other. Elsewhere the client chooses it.
    made = [whole, as_object(whole.get("file"))]
    ids = [item.get("id") or item.get("name") for item in made]
    ids += [whole.get("output_file_id"), whole.get("error_file_id")]
    ids.append(as_object(whole.get("response")).get("responsesFile"))
    return list(filter(None, map(bare_id, ids)))


def bare_id(name: object) -> str:
    """An id, without the URL or the collection that Google puts before it."""
    return as_text(name).rpartition("/")[2]
