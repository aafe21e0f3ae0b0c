import sys

from antiphon._cli import main

sys.exit(main())
