"""`python -m trtcompile`"""

import sys

from trtcompile.tools.cli import main

sys.exit(main())
