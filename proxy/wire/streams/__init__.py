"""Streamed replies: the framings that divide their bytes into events, and the tap that reads them."""
