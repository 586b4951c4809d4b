"""Adapters for the programs that call a UNet. Private, and the only code that imports a WebUI's modules."""

__all__: list[str] = []
