"""From samples to collated batches, in this process or in DataLoader workers."""
