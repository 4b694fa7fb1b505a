import sys

from paddle_moe_ops.cli import main

if __name__ == "__main__":
    sys.exit(main())
