"""`robustseg.select`: selecting frames to label, and writing them as a data set with pre-labels."""
