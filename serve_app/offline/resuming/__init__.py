"""What an unfinished job keeps on disk, and when it may carry on."""
