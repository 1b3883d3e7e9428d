"""Write a tiny random model that carries its own MTP head."""

import argparse
from pathlib import Path

from tools.tiny_models import FAMILIES, headless


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("out", type=Path)
    parser.add_argument("--headless", action="store_true", help="write the trunk alone")
    args = parser.parse_args()
    spec = FAMILIES[args.family]()
    (headless(spec) if args.headless else spec).write(args.out)


if __name__ == "__main__":
    main()
