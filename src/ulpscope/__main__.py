"""`python -m ulpscope`."""

from ulpscope.cli import main

raise SystemExit(main())
