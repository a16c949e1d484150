"""What a model forgot, whatever it was trained with."""
