"""The Horovod back end and its elastic worker. No other package imports Horovod."""
