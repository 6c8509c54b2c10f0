import sys

from moneq.cli.main import main

sys.exit(main())
