"""`python -m trtcompile`"""

import sys

from trtcompile.cli import main

sys.exit(main())
