"""The WebUI loads this file at start and at each "Reload UI"."""

from sd_engines.hosts import register

register()
