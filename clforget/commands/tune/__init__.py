"""`clforget tune`: choosing a strategy's options on validation rows."""
