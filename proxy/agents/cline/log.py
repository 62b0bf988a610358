"""Cline's logs. The CLI keeps sessions. The editor extension, like the CLI before version 3, keeps tasks."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from proxy.agents.cline.log_sessions import SUFFIX, read_session
from proxy.agents.cline.log_tasks import EVENTS_FILE, MESSAGES_FILE, is_event, read_task
from proxy.agents.logs.documents import ITEM, opening
from proxy.agents.logs.reader import Found, LogReader, Wanted
from proxy.jsonio import JsonObject, as_object

_TASKS = "User/globalStorage/saoudrizwan.claude-dev/tasks"


def _folders(home: Path, environment: Mapping[str, str]) -> Iterator[Path]:
    data = Path(
        environment.get("CLINE_DATA_DIR") or Path(environment.get("CLINE_DIR") or home / ".cline") / "data"
    )
    yield Path(environment.get("CLINE_SESSION_DATA_DIR") or data / "sessions")
    yield data / "tasks"
    # VS Code and the editors made from it, on Linux, macOS and Windows, and then their remote servers.
    for settings in (
        Path(environment.get("XDG_CONFIG_HOME") or home / ".config"),
        home / "Library/Application Support",
        Path(environment.get("APPDATA") or home / "AppData/Roaming"),
    ):
        yield from sorted(settings.glob(f"*/{_TASKS}"))
    for servers in (".*-server*", ".vscode-remote"):
        yield from sorted(home.glob(f"{servers}/data/{_TASKS}"))


def _is_task(path: Path, start: JsonObject) -> bool:
    if path.name == MESSAGES_FILE:
        return path.with_name(EVENTS_FILE).is_file()
    return path.name == EVENTS_FILE or is_event(as_object(start.get(ITEM)))


def _recognises(path: Path, records: list[JsonObject]) -> bool:
    start = opening(path, records)
    is_session = {"sessionId", "agent", "updated_at"} <= start.keys()
    return is_session or (path.name.endswith(SUFFIX) and not start) or _is_task(path, start)


def _read(path: Path, wanted: Wanted) -> Iterator[Found]:
    return read_task(path, wanted) if _is_task(path, opening(path, [])) else read_session(path, wanted)


READER = LogReader(
    agent="cline",
    title="Cline",
    command="cline",
    own_setup="as the base URL of its provider",
    folders=_folders,
    patterns=(f"*{SUFFIX}", EVENTS_FILE),
    recognises=_recognises,
    read=_read,
)
