"""Brings the runtimes that the host lacks. A WebUI runs this at every start, and ComfyUI's Manager once."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # The embedded Python of the one-click packages does not put a script's folder on the path.
    sys.path.insert(0, str(Path(__file__).resolve().parent))

    from sd_engines._install.installer import main

    sys.exit(main(sys.argv[1:]))
