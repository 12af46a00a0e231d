"""The evaluation summary, tables and plots of a saved run, as text or HTML."""
