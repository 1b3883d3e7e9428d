"""Write a tiny random model that carries its own MTP head."""

import argparse
from pathlib import Path

from tools.tiny_models import FAMILIES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    FAMILIES[args.family]().write(args.out)


if __name__ == "__main__":
    main()
