"""`clforget audit`: what a model forgot, whatever it was trained with."""
