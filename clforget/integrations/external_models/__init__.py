"""Loading and evaluating a model that another tool has trained."""
