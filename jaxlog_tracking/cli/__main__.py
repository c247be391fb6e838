import sys

from jaxlog_tracking.cli import main

sys.exit(main())
