"""From a data source to the rows of one task."""
