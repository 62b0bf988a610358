"""Typed settings: the files, overridden by the environment, overridden by flags."""

from proxy.settings.load import load_again, load_settings
from proxy.settings.model import Budget, ModelSettings, NamedUpstream, Settings
from proxy.settings.values import Threshold

__all__ = ["Budget", "ModelSettings", "NamedUpstream", "Settings", "Threshold", "load_again", "load_settings"]
