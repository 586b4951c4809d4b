"""What the parts of one pipeline share."""

import contextlib
import threading
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..._precision import Precision
from ..._store import Store
from .sampling import Sampling

if TYPE_CHECKING:
    from .part import Part


@dataclass
class Team:
    backend: str
    store: Store
    precision: Precision | None
    sampling: Sampling
    parts: list["Part"] = field(default_factory=list)
    lock: contextlib.AbstractContextManager[object] = field(default_factory=threading.RLock)
