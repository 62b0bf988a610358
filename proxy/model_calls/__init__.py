"""Pleat's own calls to a model: where they go, how they are made to fit, and how they are booked."""

from proxy.model_calls.client import ModelClient, TranscriptQuestion
from proxy.model_calls.endpoints import Endpoint, EndpointResolver
from proxy.model_calls.model import Completion, Model
from proxy.model_calls.sender import ModelSender

__all__ = [
    "Completion",
    "Endpoint",
    "EndpointResolver",
    "Model",
    "ModelClient",
    "ModelSender",
    "TranscriptQuestion",
]
