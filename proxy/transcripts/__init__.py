"""Conversations' messages, kept in the data folder when `transcripts` is on."""
