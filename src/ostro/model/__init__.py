"""One transformer whose families are configurations, with its loss and its FLOPs."""
