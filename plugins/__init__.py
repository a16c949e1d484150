"""The built-in strategies. Each is registered by an entry point, as a third party's would be."""
