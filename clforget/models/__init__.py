"""Pre-trained models, split into a backbone and heads."""
