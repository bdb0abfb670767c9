"""`serve`: one model behind the KServe v2 HTTP protocol."""
