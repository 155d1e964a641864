"""The dashboard: a Bokeh server that reads journals. Nothing here imports torch."""
