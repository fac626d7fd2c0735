import sys

from cudnn_cy._cli import main

sys.exit(main())
