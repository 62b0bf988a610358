"""`pleat service`: keep `pleat serve` running under the user's own systemd or launchd."""
