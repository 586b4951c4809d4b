"""The Engines tab, for Gradio 3.41 and 4. Private."""

__all__: list[str] = []
