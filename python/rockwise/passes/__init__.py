"""The passes, one to a file. `pipeline` is the table that orders them."""
