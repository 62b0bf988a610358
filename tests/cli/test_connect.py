"""`pleat connect` and `pleat disconnect`, in a home of their own, beside a real server."""

import asyncio
import json
import sys
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.connecting.documents import parsed
from proxy.connecting.files import EditedFile
from proxy.simulator import Client, Simulator
from tests.support.folders import files_in
from tests.support.histories import user
from tests.support.processes import Pleat, without_settings

CLAUDE, CODEX = ".claude/settings.json", ".codex/config.toml"
OWN = ".config/pleat/pleat.toml"
OPENCODE, PI = ".config/opencode/opencode.jsonc", ".pi/agent/models.json"
COMMENTED = (
    '{\n\t// My own.\n\t"theme": "dark", /* at night */\n\t"provider": {\n\t\t"x": {}, // mine\n\t},\n}\n'
)
TABLES = '# My own.\nmodel = "gpt-5"  # the best\n\n# Tools.\n[mcp_servers.docs]\ncommand = "serve"\n'


class Home:
    def __init__(self, path, provider):
        self.path, self.server = path, Pleat(provider.url, path.with_name("data"))
        self.environment = {
            "HOME": str(path),
            "XDG_CONFIG_HOME": "",
            "PLEAT_DATA_DIR": str(path.with_name("data")),
        }
        self.server.prelude = f"import os; os.environ.update({self.environment!r})\n"
        path.mkdir()

    def write(self, name, text):
        (path := self.path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    def files(self):
        return files_in(self.path)

    async def pleat(self, *words, status=0, **variables):
        moved = ("CLAUDE_", "CODEX_", "PI_")
        kept = {name: value for name, value in without_settings().items() if not name.startswith(moved)}
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "proxy", *words),
            env=kept | self.environment | variables,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        printed = (await process.communicate())[0].decode()
        assert process.returncode == status and "Traceback" not in printed, printed
        return printed


@pytest.fixture
async def home(tmp_path, provider):
    async with (made := Home(tmp_path / "home", provider)).server:
        yield made


@pytest.mark.parametrize(
    ("agent", "name", "text"),
    [
        ("claude", CLAUDE, None),
        (
            "claude",
            CLAUDE,
            '\ufeff{\r\n    "env": {"KEY": "made-up-secret"},\r\n    "x": [1.50, "C:\\\\xampp // y"]\r\n}',
        ),
        ("codex", CODEX, None),
        ("codex", CODEX, TABLES),
        ("opencode", OPENCODE, COMMENTED),
        ("pi", PI, ""),
    ],
)
async def test_an_agent_is_connected_and_its_files_come_back_as_they_were(home, agent, name, text):
    if text is not None:
        home.write(name, text).chmod(0o640)
    before = home.files()
    printed = await home.pleat("connect", agent)
    assert f"= {home.server.origin}" in printed and "While Pleat is not running" in printed
    written = (home.path / name).read_text(encoding="utf-8-sig")
    assert home.server.origin in str(tomllib.loads(written) if agent == "codex" else parsed(written, ".json"))
    assert all(
        comment in written
        for comment in ("My own.", "at night", "mine", "the best", "1.50")
        if comment in (text or "")
    )
    assert b"made-up-secret" not in (home.path / ".config/pleat/connections.json").read_bytes()
    assert (await home.pleat("status")).endswith(
        f"serving on {home.server.origin[7:]} | connected: {agent}\n"
    )
    assert "connected already" in await home.pleat("connect", agent, status=1)

    await home.server.kill()
    status = json.loads(await home.pleat("status", "--json"))
    assert (status["servers"], status["connected"], status["calls"]) == ([], [agent], 0)
    await home.pleat("disconnect", agent)
    assert home.files() == before and (await home.pleat("status")).endswith("| no server\n")
    assert (
        (home.path / name).stat().st_mode & 0o777 == 0o640
        if text is not None
        else not (home.path / name).parent.exists()
    )


@pytest.mark.parametrize("where", ["file", "variable"])
async def test_a_base_url_that_was_there_stays_that_agents_upstream(home, provider, where):
    async with Simulator() as gateway:
        named = {"ANTHROPIC_BASE_URL": gateway.origin}
        path = home.write(CLAUDE, json.dumps({"env": named if where == "file" else {}}))
        home.write(".config/pleat/pleat.toml", "# Mine.\nkeep_turns = 5\n")
        before = home.files()
        await home.pleat("connect", "claude", **named if where == "variable" else {})
        url = json.loads(path.read_text())["env"]["ANTHROPIC_BASE_URL"]
        for base_url, key in ((f"{url}/v1", "sk-ant-api03-made-up"), (home.server.url, "made-up")):
            async with Client(base_url, api="messages", key=key) as client:
                assert not (
                    await client.post(
                        json.dumps({"model": "m", "max_tokens": 9, "messages": [user("Hi")]}).encode()
                    )
                ).error
        assert [[call.credential for call in server.calls] for server in (gateway, provider)] == [
            ["sk-ant-api03-made-up"],
            ["made-up"],
        ]
    assert len(home.server.rows()) == 2
    await home.pleat("disconnect", "claude")
    assert home.files() == before


@pytest.mark.parametrize(
    ("agent", "name", "text", "cause"),
    [
        ("claude", CLAUDE, '{"env": {', "does not parse"),
        ("claude", CLAUDE, '{// Claude Code takes none\n"env": {}}', "does not parse"),
        ("claude", CLAUDE, '{"env": []}', "no table to stand in"),
        ("claude", CLAUDE, "{}".encode("utf-16"), "not UTF-8"),
        (
            "claude",
            CLAUDE,
            '{"env": {"ANTHROPIC_BASE_URL": "https://me:secret@127.0.0.1"}}',
            "will not do as an upstream",
        ),
        ("claude", CLAUDE, '{"env": {}, "env": {}}', "cannot edit"),
        ("codex", CODEX, "model = gpt-5", "does not parse"),
        ("codex", CODEX, 'model_provider = "ollama"', "has no base_url"),
        ("opencode", OPENCODE, "{/* never closed", "does not parse"),
    ],
)
async def test_a_file_that_will_not_do_is_left_alone(home, agent, name, text, cause):
    home.write(name, text)
    before = home.files()
    assert cause in await home.pleat("connect", agent, status=1)
    assert home.files() == before


async def test_nothing_changes_without_a_server_that_takes_the_upstream(home):
    home.write(CODEX, 'openai_base_url = "http://127.0.0.1:9/v1"\n')
    before = home.files()
    other_user = {"XDG_CONFIG_HOME": str(home.path / "elsewhere")}
    assert "did not take the upstream" in await home.pleat("connect", "codex", status=1, **other_user)
    await home.server.kill()
    assert "No `pleat serve` is running" in await home.pleat("connect", "codex", status=1)
    assert "nothing to undo" in await home.pleat("disconnect", "codex", status=1)
    assert home.files() == before


@pytest.mark.parametrize(
    ("agent", "name", "text", "old", "new"),
    [
        ("codex", CODEX, TABLES, "gpt-5", "gpt-6"),
        ("opencode", OPENCODE, COMMENTED, "dark", "light"),
        ("claude", CLAUDE, '{\n  "model": "opus"\n}\n', "opus", "sonnet"),
    ],
)
async def test_later_edits_stay_and_a_link_stays_a_link(home, agent, name, text, old, new):
    real = home.write("dotfiles/settings", text)
    (link := home.write(name, "")).unlink()
    link.symlink_to(real)
    await home.pleat("connect", agent)
    real.write_text(real.read_text().replace(old, new))
    await home.pleat("disconnect", agent)
    assert link.is_symlink() and real.read_text() == text.replace(old, new)


async def test_a_value_that_the_user_has_changed_stays(home):
    await home.pleat("connect", "claude")
    path = home.path / CLAUDE
    path.write_text(path.read_text().replace(home.server.origin, "http://127.0.0.1:9"))
    assert "connected" not in await home.pleat("status")
    assert "env.ANTHROPIC_BASE_URL in" in await home.pleat("disconnect", "claude")
    assert json.loads(path.read_text()) == {"env": {"ANTHROPIC_BASE_URL": "http://127.0.0.1:9"}}


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [(CODEX, "http://127.0.0.1", "http://localhost"), (OWN, "url =", 'context_window = "32k"\nurl =')],
)
async def test_an_upstream_that_the_user_has_built_on_stays(home, name, old, new):
    home.write(CODEX, 'openai_base_url = "http://127.0.0.1:9/v1"\n')
    await home.pleat("connect", "codex")
    home.write(name, (home.path / name).read_text().replace(old, new))
    assert "upstreams.codex.url in" in await home.pleat("disconnect", "codex")
    assert (
        tomllib.loads((home.path / OWN).read_text())["upstreams"]["codex"]["url"] == "http://127.0.0.1:9/v1"
    )


async def test_two_agents_can_leave_in_any_order_and_a_comment_stays(home):
    own = home.write(OWN, "keep_turns = 5\n")
    home.write(CODEX, 'openai_base_url = "http://127.0.0.1:9/v1"\n')
    await home.pleat("connect", "codex")
    await home.pleat("connect", "claude", ANTHROPIC_BASE_URL="http://127.0.0.1:9")
    own.write_text(own.read_text() + "# Mine.\n")
    for agent in ("codex", "claude"):
        await home.pleat("disconnect", agent)
    assert own.read_text() == "keep_turns = 5\n# Mine.\n"


async def test_a_run_of_a_connected_agent_needs_no_server(home, provider):
    home.write(CODEX, f'openai_base_url = "{provider.url}"\n')
    await home.pleat("connect", "codex")
    await home.server.kill()
    call = 'u.urlopen(sys.argv[2].split(\'"\')[1] + \'/responses\', b\'{"model": "gpt-5", "input": "Hi"}\')'
    (codex := home.write("codex", f"#!{sys.executable}\nimport sys, urllib.request as u\n{call}")).chmod(
        0o700
    )
    assert "1 call, cost" in await home.pleat("run", "--", str(codex))
    assert len(provider.calls) == 1


_NAMES = st.sampled_from("abc")
_GAPS = st.sampled_from(["", " ", "\n  ", " // note\n", "\r\n\t", " /* note */ "])


@st.composite
def commented_objects(draw, depth=0):
    members = []
    for name in draw(st.lists(_NAMES, unique=True)):
        value = draw(commented_objects(depth + 1)) if depth < 2 else '"old"'
        members.append(f'{draw(_GAPS)}"{name}":{draw(st.sampled_from(["", " "]))}{value}{draw(_GAPS)}')
    comma = "," if members and draw(st.booleans()) else ""
    return "{" + ",".join(members) + comma + draw(_GAPS) + "}"


@given(
    commented_objects(), st.lists(st.tuples(_NAMES, _NAMES, _NAMES), min_size=1, max_size=3), st.booleans()
)
def test_any_layout_keeps_its_comments_and_gets_its_values_back(tmp_path_factory, text, keys, is_edited):
    (path := tmp_path_factory.mktemp("layout") / "settings.jsonc").write_bytes(text.encode())
    file = EditedFile(path)
    for way in keys:
        file.set(way, "new")
    change = file.change()
    file.save()
    assert path.read_text().count("note") == text.count("note")
    path.write_bytes(path.read_bytes().replace(b'": "new', b'":  "new') if is_edited else path.read_bytes())
    assert EditedFile(path).undo(change) == []
    assert parsed(path.read_text(), ".json") == parsed(text, ".json") and path.read_text().count(
        "note"
    ) == text.count("note")
    assert is_edited or path.read_bytes() == text.encode()
