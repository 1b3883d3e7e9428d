"""Make the test models: Sapling, and random weights in the shape of Ternary Bonsai 2."""
