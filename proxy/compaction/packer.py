"""Fill a budget by priority."""

from collections.abc import Hashable

from proxy.history.tokens import Count

_MOST_CHARS_PER_TOKEN = 10  # nearly all text has fewer, so a longer one is turned down without being counted


class Packer:
    """Holds what has been chosen for a prompt. The order of the offers is the priority.

    An item has a key, and may be offered in several forms. A later form replaces the one that is held.
    """

    def __init__(self, count: Count, used_tokens: int = 0) -> None:
        self.used_tokens = used_tokens
        self._count = count
        self._held: dict[Hashable, tuple[str, int]] = {}

    def offer(self, key: Hashable, text: str, up_to_tokens: float, extra_tokens: int = 0) -> bool:
        """Take the text if all that is held then stays within `up_to_tokens`. Returns whether it is held."""
        held, held_tokens = self._held.get(key, (None, 0))
        if text == held:
            return True
        room_tokens = up_to_tokens - self.used_tokens + held_tokens - extra_tokens
        if len(text) > _MOST_CHARS_PER_TOKEN * room_tokens or (tokens := self._count(text)) > room_tokens:
            return False
        self._held[key] = (text, tokens + extra_tokens)
        self.used_tokens += tokens + extra_tokens - held_tokens
        return True

    def __contains__(self, key: Hashable) -> bool:
        return key in self._held

    def text(self, key: Hashable) -> str:
        """The form in which an item is held. Empty if it is not."""
        return self._held.get(key, ("", 0))[0]
