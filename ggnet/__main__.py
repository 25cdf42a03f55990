import sys

from ggnet.cli import main

sys.exit(main())
