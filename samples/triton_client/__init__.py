"""A client for Triton and for `trtconv serve`."""
