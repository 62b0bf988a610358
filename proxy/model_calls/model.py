"""A model that Pleat asks, and what it answers."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from proxy.config import Config
from proxy.spend.labels import Labels
from proxy.upstream.failures import Failure
from proxy.upstream.target import Target
from proxy.wire import Wire
from proxy.wire.overflows import Overflow
from proxy.wire.request import Request

Validator = Callable[[str, bytes, int, str], str]
"""From an answer, the request's body and tokens, and the answer before: why it is of no use, or nothing."""


@dataclass(frozen=True, slots=True)
class Model:
    """A model at one upstream, and on whose account it is asked."""

    name: str
    target: Target
    wire: Wire
    config: Config
    labels: Labels
    """For the rows of its calls. Each gets an id of its own."""
    ratio: float = 1.0
    """Its tokens for each of Pleat's."""
    like: Request | None = None
    """A request that this server has taken, from which ours start."""
    tidy: Callable[[str], str] = str
    """Is applied to an answer before it is validated."""
    validate: Validator = lambda *_: ""

    def untuned(self) -> "Model":
        """The model, asked without the sampling and reasoning settings that the client chose for it."""
        # A format takes those over only from a request that names the same model.
        return dataclasses.replace(self, like=self.like and dataclasses.replace(self.like, model=""))


@dataclass(frozen=True, slots=True)
class Completion:
    """A model's answer, or why there is none."""

    text: str = ""
    failure: Failure | None = None
    overflow: Overflow | None = None
    rejection: str = ""
    """Why a reply that did come is of no use."""
    headers: Mapping[str, str] = field(default_factory=dict)
    over_budget: bool = False
    out_of_time: bool = False
    """It used all its time. Another try would too, and would hold a small server's only slot meanwhile."""
    refuses_usage_option: bool = False

    @property
    def ok(self) -> bool:
        return not (self.failure or self.rejection)

    @property
    def problem(self) -> str:
        return f"{self.failure}: {self.failure.advice}" if self.failure else self.rejection
