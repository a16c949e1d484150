"""clforget inside other people's training loops."""
