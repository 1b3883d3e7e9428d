"""Models in, a plan or findings out: extract, merge, strip, inspect, diff, edit and repack."""
