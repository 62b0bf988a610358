"""The readers of logs: a module for each agent, and one for conversations that were saved without usage."""

from proxy.replay.logs import claude_code, cline, codex, gemini_cli, opencode, pi, qwen_code

READERS = (
    claude_code.READER,
    cline.READER,
    codex.READER,
    gemini_cli.READER,
    opencode.READER,
    pi.READER,
    qwen_code.READER,
)
"""The agents' readers. A file that none of them recognises may be a saved conversation."""
