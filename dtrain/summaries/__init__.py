"""Summaries of runs, read from their journals, and their comparison. The dashboard and `dtrain runs` share them."""
