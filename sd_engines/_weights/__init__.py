"""Named tensors, read lazily from files or taken from memory. Nothing here knows a model family."""
