"""The Markdown document with which a conversation can be started afresh."""
