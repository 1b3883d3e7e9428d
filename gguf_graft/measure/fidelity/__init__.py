"""How far a model's distributions are from a reference's."""
