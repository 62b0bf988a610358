"""Several thresholds, as people type them."""

import re
from collections.abc import Sequence

from proxy.errors import UserError
from proxy.settings import Threshold
from proxy.settings.values import parse_threshold

# The comma in 40k,64k parts two values. The one in 64,000 does not.
_SEPARATOR = re.compile(r"(?<!\d),|,(?!\d{3}(?![\dkKmM%]))")


def parse_thresholds(given: Sequence[str]) -> list[Threshold]:
    thresholds = []
    for text in filter(str.strip, (piece for value in given for piece in _SEPARATOR.split(value))):
        try:
            thresholds.append(parse_threshold(text))
        except ValueError as fault:
            raise UserError(f"--threshold: {text!r} will not do; {fault}.") from None
    return list(dict.fromkeys(thresholds))
