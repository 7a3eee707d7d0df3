import sys

from attnfuse.tools.cli import main

sys.exit(main())
