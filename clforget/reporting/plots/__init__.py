"""The plots of a results folder and of the report."""
