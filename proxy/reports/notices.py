"""What a reader of any report should be told about how Pleat is set up."""

from proxy.store import Reader, Scope


def notices(reader: Reader, scope: Scope) -> list[str]:
    """Whole sentences, each with its remedy."""
    return [
        f"In {event.conversation}, {event.detail['reason']}. "
        "Pleat compacts as far as it can; raise the threshold."
        for event in reader.events(scope, limit=1, kind="threshold_unmet")
    ]
