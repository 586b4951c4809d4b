"""`sd-engines bench`: every figure is a ratio between contenders that take turns in one run."""
