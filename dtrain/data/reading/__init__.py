"""Reading samples and collating them into batches, in this process or in DataLoader workers."""
