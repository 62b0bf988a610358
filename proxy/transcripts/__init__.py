"""Conversations' messages, kept in the data folder when `transcripts` is on."""

from proxy.transcripts.reading import Transcript, Transcripts, file_stem, parse_transcript
from proxy.transcripts.recorded import Recorded, load_recorded
from proxy.transcripts.writing import Transcriber

__all__ = [
    "Recorded",
    "Transcriber",
    "Transcript",
    "Transcripts",
    "file_stem",
    "load_recorded",
    "parse_transcript",
]
