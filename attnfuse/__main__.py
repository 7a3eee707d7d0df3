import sys

from attnfuse.cli import main

sys.exit(main())
