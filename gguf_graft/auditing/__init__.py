"""What a model's files really hold: parameters, packing schemes and faults."""
