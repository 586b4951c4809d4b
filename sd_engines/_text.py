"""Makes a name that a user or a file system chose fit to be shown. HTML has its own step, in the tab."""


def encodable(text: str) -> str:
    """A file name that is not valid Unicode holds characters that no page, JSON answer or PNG can."""
    return text.encode(errors="replace").decode()


def on_one_line(text: str) -> str:
    """For a dropdown or an infotext's field, which a line break would end."""
    return encodable(" ".join(text.splitlines()))
