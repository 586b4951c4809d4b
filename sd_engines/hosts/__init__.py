"""Adapters for the programs that call a UNet. Private, and the only code that imports a WebUI's modules."""

__all__: list[str] = []

from .._install import activate


def register() -> None:
    """Hooks into the WebUI that is running."""
    activate()
    from ._a1111.hooks import register

    register()
