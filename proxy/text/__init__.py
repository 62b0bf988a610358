"""Operations on plain text of any size: clipping, fencing, one-line forms and Markdown."""
