"""`clforget repair`: taking back what a finished fine-tune forgot."""
