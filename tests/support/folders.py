"""What a folder holds, read beside a server that may be writing to it."""


def files_in(folder):
    """Each file's bytes, by its path."""
    while True:
        try:
            return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        except FileNotFoundError:
            continue  # it may have been renamed, so look again


def bytes_in(folder):
    return b"".join(files_in(folder).values())
