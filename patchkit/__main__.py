"""The entry point of ``python -m patchkit``."""

from patchkit._cli import main

raise SystemExit(main())
