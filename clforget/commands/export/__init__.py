"""`clforget export`: a trained model as a folder for plain transformers, or as an adapter for plain PEFT."""
