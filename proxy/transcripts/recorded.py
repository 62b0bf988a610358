"""A transcript's main history, as turns, and the calls that produced them."""

from dataclasses import dataclass

from proxy import jsonio
from proxy.errors import UserError
from proxy.history.turn import Turn
from proxy.settings import Settings
from proxy.transcripts.reading import Transcript, Transcripts
from proxy.wire import WIRES, Wire
from proxy.wire.credentials import without_masks
from proxy.wire.reader import OverLimit, RequestReader
from proxy.wire.request import Request
from proxy.wire.spans import Unreadable


@dataclass(frozen=True, slots=True)
class Recorded:
    """A transcript's main history as turns, with the call that produced each."""

    wire: Wire
    turns: list[Turn]
    call_turns: dict[str, int]
    """The turn that each call of this history produced, by its id. Retries are in, side branches are not."""
    origin: str
    """Of the upstream that it went to."""
    request: Request
    """Its last request, with the reply added and without any credential."""
    headers: dict[str, str]
    """Those of that request that a transcript keeps."""


def load_recorded(settings: Settings, conversation: str) -> Recorded:
    """Read a conversation's transcript as turns. Raises UserError."""
    transcript = Transcripts(settings.data_dir).load(conversation)
    wire = WIRES[transcript.main_call["api"]]
    fields = without_masks(transcript.main_call["fields"])
    body = jsonio.dumps(fields | {wire.history_field: transcript.items()})
    try:
        request = RequestReader(settings).read(wire, body, b"")
    except OverLimit as over:
        raise UserError(f"This transcript is over the limit {over.setting}; raise that setting.") from None
    except Unreadable as fault:
        raise UserError(f"This transcript cannot be read, since {fault}; restore the file.") from None
    origin = jsonio.as_text(transcript.main_call.get("origin"))
    headers = {name: jsonio.as_text(value) for name, value in transcript.main_call["headers"].items()}
    return Recorded(wire, request.history.turns(), _call_turns(transcript), origin, request, headers)


def _call_turns(transcript: Transcript) -> dict[str, int]:
    main = transcript.main_call
    turns = {call["call"]: jsonio.as_count(call.get("turn")) for call in transcript.calls}
    direct = {call["call"]: turns[call["call"]] for call in transcript.main_calls}
    # Some clients rewrite their newest message once it is answered, so that no later history holds it.
    last_turn = min(turns[main["call"]], len(transcript.main_message_ids) + 1)
    missing = set(range(1, last_turn)) - set(direct.values())
    alike = (call["call"] for call in transcript.calls if call["root"] == main["root"])
    rebuilt = {turns[call_id]: call_id for call_id in alike if turns[call_id] in missing}
    return direct | {call_id: turn for turn, call_id in rebuilt.items()}
