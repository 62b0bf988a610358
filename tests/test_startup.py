import subprocess
import sys


def test_commands_that_make_no_request_start_without_aiohttp():
    """`serve` is among them, since it listens before it loads the server."""
    commands = ("serve", "report", "export", "show", "handoff", "forget", "copy")
    modules = ", ".join(f"proxy.cli.{name}" for name in commands)
    script = f"import sys, {modules}; sys.exit('aiohttp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_the_server_starts_without_the_readers_of_agents_logs():
    loaded = "[name for name in sys.modules if name.startswith('proxy.agents.') and 'log' in name]"
    script = f"import sys, proxy.server; sys.exit({loaded} or None)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
