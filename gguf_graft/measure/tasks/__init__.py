"""Task scores: problem sets, a model's saved answers, and how many of them are right."""
