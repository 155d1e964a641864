"""All that touches Horovod. No other package imports it."""
